import pytest
from support.installs import Installer


@pytest.fixture(scope="session")
def make_installer(tmp_path_factory):
    """One with pip and one with uv. They last, since torch takes seconds to install."""
    made = {}

    def make(tool):
        if tool not in made:
            made[tool] = Installer(tmp_path_factory.mktemp(tool), with_pip=tool == "pip")
        return made[tool]

    yield make
    for installer in made.values():
        installer.stop()


@pytest.fixture
def user(make_installer):
    return make_installer("pip")
