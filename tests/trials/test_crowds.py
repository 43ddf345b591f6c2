"""256 cold clients at once make one daemon and one compile."""

import random
import shutil
import socket
import sys
import time
from pathlib import Path

import opkiln
import pytest
from support.container import as_root
from support.loads import long_trial

SIZE = 256

# Each line of input is a number, for which a crowd loads an op that nobody has built.
CROWDS = """
import os, sys, opkiln

# So many reports of progress would fill a pipe.
os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

def member(gate, number):
    os.read(gate, 1)
    source = 'extern "C" int value() { return N; }'
    assert opkiln.load_op("op.cpp", source=source, defines={"N": number}).value() == number

for number in range(int(sys.argv[2])):
    gate, opener = os.pipe()
    for _ in range(int(sys.argv[1])):
        if os.fork() == 0:
            os.close(opener)
            member(gate, number)
            os._exit(0)
    print("ready", flush=True)
    input()
    os.close(opener)
    os.close(gate)
    print(sum(os.wait()[1] == 0 for _ in range(int(sys.argv[1]))), flush=True)
"""


class Crowds:
    def __init__(self, node, size=SIZE, rounds=1, **variables):
        self.size, self.errors = size, node.folder / "errors"
        self.leader = node.start(sys.executable, "-c", CROWDS, size, rounds, **variables)

    def gather(self):
        assert self.leader.stdout.readline() == "ready\n", self.errors.read_text()

    def release(self):
        print(file=self.leader.stdin, flush=True)

    def check(self):
        assert int(self.leader.stdout.readline()) == self.size, self.errors.read_text()


def together(*crowds):
    for step in (Crowds.gather, Crowds.release, Crowds.check):
        for crowd in crowds:
            step(crowd)


def daemons_started(store):
    return (store / "daemon.log").read_text().count(" started\n")


@pytest.mark.parametrize("has_stale_socket", [False, True])
def test_a_cold_crowd(kiln, has_stale_socket):
    if has_stale_socket:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(kiln.status()["socket"])
    together(Crowds(kiln.node))
    assert daemons_started(kiln.node.store) == 1
    stats = kiln.node.stats()
    assert (stats["compiles"], stats["local_hits"]) == (1, SIZE - 1)


@pytest.mark.parametrize("rounds", [3, long_trial(100)])
def test_crowds_at_the_moment_of_idle_exit(kiln, rounds):
    """Each crowd comes later if the last met the old daemon, and earlier if it did not."""
    idle, choose = 0.05, random.Random(3)
    crowds, delay, too_late = Crowds(kiln.node, rounds=rounds), idle, 0
    for _ in range(rounds):
        crowds.gather()
        # The first request sets the timeout, and the second has the daemon look at its clock often.
        for _ in range(2):
            kiln.error("no_such_op", {"OPKILN_IDLE_TIMEOUT": idle})
        before = daemons_started(kiln.node.store)
        time.sleep(max(delay, 0))
        crowds.release()
        crowds.check()
        started = daemons_started(kiln.node.store) - before
        assert started <= 1
        too_late += started
        delay += choose.uniform(0, -0.005 if started else 0.005)
    assert kiln.compiles() == rounds
    print(f"{too_late} of {rounds} crowds came too late for the old daemon")
    assert rounds < 100 or 0 < too_late < rounds


def test_two_versions_on_one_store(node, tmp_path):
    other = shutil.copytree(Path(opkiln.__file__).parent, tmp_path / "site/opkiln")
    command, version = other / "bin/opkiln", opkiln.__version__.encode()
    command.write_bytes(
        command.read_bytes().replace(b"opkiln " + version, b"opkiln 9" + version[1:])
    )
    together(Crowds(node, SIZE // 2), Crowds(node, SIZE // 2, PYTHONPATH=other.parent))
    node.run(command, "daemon", "stop")
    assert daemons_started(node.store) == 2
    assert "opkiln 9" in (node.store / "daemon.log").read_text()
    assert node.stats()["compiles"] == 1
    node.opkiln("verify")


@as_root
def test_two_containers_on_one_store(node, make_container):
    options = {"shared": [node.folder], "OPKILN_CACHE_DIR": node.store}
    containers = [make_container(**options) for _ in range(2)]
    together(*(Crowds(container, SIZE // 2) for container in containers))
    for container in containers:
        container.opkiln("daemon", "stop")
    assert daemons_started(node.store) == 2
    assert node.stats()["compiles"] == 1
    node.opkiln("verify")
