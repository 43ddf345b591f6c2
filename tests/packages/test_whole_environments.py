"""The manual's way from an empty venv to a working one, with real packages from the real index."""

import json
import re
import sys

import pytest
from support import toolchains
from support.installs import UV, shared_data
from support.pages import follow, samples
from support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]
(REQUIREMENTS,) = (it.text for it in samples("docs/packages.md") if it.file == "requirements.txt")


class Member(User):
    """Has an empty venv and an opkiln that is installed apart. Only a builder has compilers."""

    def __init__(self, folder, team, is_builder):
        super().__init__(folder, shared_data() if is_builder else None)
        for venv in ("venv", "tool"):
            self.run(sys.executable, "-m", "venv", "--without-pip", venv)
        self.run(UV, "pip", "install", "-q", "--python", "tool", "packaging")
        (site,) = self.folder.glob("tool/lib/*/site-packages")
        (site / "opkiln.pth").write_text(str(toolchains.ROOT / "build/site"))
        self.script("bin/opkiln", f'exec {self.folder}/tool/bin/python -m opkiln "$@"')
        self.script("bin/pip", 'exec uv pip "$@"')
        (self.folder / "bin/uv").symlink_to(UV)
        (self.folder / "bin/bash").symlink_to("/bin/bash")
        self.write("requirements.txt", REQUIREMENTS)
        self.env.update(
            OPKILN_REMOTE=f"file://{team}/remote",
            OPKILN_TRUSTED_KEYS=team / "ci.pub",
            OPKILN_SIGNING_KEY=team / "ci.key" if is_builder else None,
            OPKILN_NO_COMPILE=None if is_builder else "1",
            # Their device code is never run here, and ptxas would take long over it.
            NVCC_APPEND_FLAGS="--Ofast-compile=max",
            VIRTUAL_ENV=self.folder / "venv",
            PATH=f"{self.folder}/bin" + ":/usr/bin:/bin" * is_builder,
        )

    def require_imports(self, venv="venv"):
        code = "import torch, accelerate, torchsort, causal_conv1d, causal_conv1d_cuda"
        self.run(self.folder / venv / "bin/python", "-c", code)


@pytest.fixture(scope="module")
def make_member(tmp_path_factory):
    team, members = tmp_path_factory.mktemp("team"), []
    (team / "remote").mkdir()
    User(team).opkiln("keygen", team / "ci")

    def make(is_builder=False):
        members.append(Member(tmp_path_factory.mktemp("member"), team, is_builder))
        return members[-1]

    builder = make(is_builder=True)
    builder.run("opkiln", "install", "-r", "requirements.txt", "--arch", "8.0;9.0")
    builder.require_imports()
    yield make
    for member in members:
        member.stop()


def test_the_manuals_installs(make_member, marked_samples):
    member = make_member()
    follow(member, marked_samples)
    member.require_imports()
    assert not member.toolkits.exists()


def test_the_manuals_uv_project(make_member, marked_samples):
    member = make_member()
    about = f"name = 'work'\nversion = '1'\nrequires-python = '=={sys.version.split()[0]}'"
    member.write(
        "pyproject.toml", f"[project]\n{about}\ndependencies = {json.dumps(REQUIREMENTS.split())}"
    )
    options = {"VIRTUAL_ENV": None, "UV_PYTHON": sys.executable, "TORCH_CUDA_ARCH_LIST": "9.0"}
    member.run("opkiln", "run", "--", "uv", "lock", **options)
    locked = (member.folder / "uv.lock").read_text()
    follow(member, marked_samples, **options)
    member.require_imports(".venv")
    assert (member.folder / "uv.lock").read_text() == locked and not member.toolkits.exists()


def test_the_manuals_dockerfile(make_member, marked_samples):
    """There is no Docker here, so each stage's last command runs in a venv of its own."""
    (dockerfile,) = (sample.text for sample in marked_samples if not sample.file)
    _, write_wheels, install = re.findall(r"^RUN (.*)", dockerfile, re.MULTILINE)
    first, second = make_member(), make_member()
    first.run("bash", "-c", write_wheels)
    (first.folder / "wheels").rename(second.folder / "wheels")
    second.run("bash", "-c", install)
    second.require_imports()
