import pytest
from support.installs import Installer
from support.small_installs import Index, Venv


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


@pytest.fixture
def index(tmp_path):
    return Index(tmp_path / "index")


@pytest.fixture
def make_venv(tmp_path, index):
    """With `torch`, it has that release, which the index then offers too."""
    made = []

    def make(tool="uv", torch=1, cuda=None, **options):
        made.append(venv := Venv(tmp_path / f"user{len(made)}", index, tool, **options))
        if torch:
            command = [venv.env["UV"], "pip", "install", "-q", "--no-cache"]
            index.torch(torch, cuda)
            venv.run(*command, f"torch=={torch}.0")
        return venv

    yield make
    for venv in made:
        venv.stop()


@pytest.fixture(params=["pip", "uv"])
def tool(request):
    return request.param


@pytest.fixture
def venv(make_venv, tool):
    return make_venv(tool)
