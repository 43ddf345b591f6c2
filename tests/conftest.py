import os
import signal
import sys

import pytest
from support.compilers import WatchedCompiler
from support.devices import cuda_device, device, driver, place  # noqa: F401
from support.driver import ptx_keeping
from support.kiln import Kiln
from support.node import Node
from support.pages import marked_samples  # noqa: F401

# A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Starts again with what the simulator needs preloaded, since this process starts daemons."""
    if ptx_keeping() and "LD_PRELOAD" not in os.environ:
        if capture := config.pluginmanager.getplugin("capturemanager"):
            capture.stop_global_capturing()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ptx_keeping())


@pytest.fixture(scope="session", autouse=True)
def shared_node(tmp_path_factory):
    """Gives loads in the test process itself a store and a daemon that are not the user's."""
    node = Node(tmp_path_factory.mktemp("shared"), **ptx_keeping())
    os.environ.clear()
    os.environ.update(node.env)
    yield node
    node.stop()


@pytest.fixture
def make_node(request, tmp_path):
    nodes = []
    launches = not {"driver", "device", "cuda_device"}.isdisjoint(request.fixturenames)

    def make(**variables):
        variables = {**ptx_keeping(), **variables} if launches else variables
        nodes.append(Node(tmp_path / f"node{len(nodes)}", **variables))
        return nodes[-1]

    yield make
    for node in nodes:
        node.stop()


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture
def kiln(node, monkeypatch):
    return Kiln(node, monkeypatch)


@pytest.fixture
def watched(node):
    return WatchedCompiler(node)
