import pytest
from support.container import Container


@pytest.fixture
def make_container(tmp_path):
    containers = []

    def make(**options):
        containers.append(Container(tmp_path / f"container{len(containers)}", **options))
        return containers[-1]

    yield make
    for container in containers:
        container.stop()


@pytest.fixture
def box(make_container):
    """A container with an ordinary user, who has a home and no opkiln setting."""
    box = make_container(OPKILN_CACHE_DIR=None, XDG_CACHE_HOME=None, TMPDIR=None, HOME="/home")
    box.mount("/home")
    box.user = 4321
    return box
