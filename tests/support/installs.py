"""Environments with only torch in them, and packages to install there with no network."""

import os
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from importlib import metadata
from pathlib import Path

from support.node import COMMAND
from support.toolchains import HOME, ROOT, installed
from support.user import User

UV = Path(sys.executable).with_name("uv")


def sdist(name, version):
    """pip would run its setup.py to download it."""
    path = HOME / "sdists" / f"{name}-{version}.tar.gz"
    if not path.exists():
        # setuptools cannot be imported into a process that has imported pip.
        ask = "from pip._internal.models.index import PyPI; print(PyPI.simple_url, end='')"
        usual = subprocess.check_output([sys.executable, "-c", ask], text=True)
        page = f"{os.environ.get('PIP_INDEX_URL', usual).rstrip('/')}/{name}/"
        links = urllib.request.urlopen(page).read().decode()
        link = re.search(rf'href="([^"]*-{re.escape(version)}\.tar\.gz)', links)[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, _ = urllib.request.urlretrieve(
            urllib.parse.urljoin(page, link), f"{path}.{os.getpid()}"
        )
        os.replace(draft, path)
    return path


def wheels():
    """What builds need."""
    names = ["ninja", "packaging", "psutil", "setuptools", "wheel", "scikit-build-core"]
    return installed("build-wheels", [sys.executable, "-m", "pip", "download", "-q", *names, "-d"])


def shared_data():
    """An XDG_DATA_HOME that has torch's toolkit."""
    user = User(HOME / "toolkit-user")
    user.run(COMMAND, "toolkit", "install", hidden=True)
    return user.folder / "data"


class Installer(User):
    """Has a venv of its own, with pip or else with uv."""

    def __init__(self, folder, with_pip=True, torch=None):
        super().__init__(folder, shared_data())
        venv = self.folder / "venv"
        subprocess.run(
            [sys.executable, "-m", "venv", *["--without-pip"] * (not with_pip), venv], check=True
        )
        self.interpreter = venv / "bin/python"
        wanted = [f"torch=={torch or metadata.version('torch')}", "packaging"]  # opkiln needs it.
        command = [UV, "pip", "install", "-q", "--python", self.interpreter]
        subprocess.run([*command, *wanted], check=True)
        (self.site,) = venv.glob("lib/*/site-packages")
        (self.site / "opkiln.pth").write_text(str(ROOT / "build/site"))
        self.index = self.folder / "index"
        self.index.mkdir()
        for wheel in wheels().iterdir():
            self.offer(wheel)
        (self.folder / "tmp").mkdir()
        self.write("uv.toml", f"no-index = true\nfind-links = ['{self.index}']\n")
        self.env.update(
            PIP_NO_INDEX="1",
            PIP_FIND_LINKS=str(self.index),
            UV=None if with_pip else str(UV),
            UV_CONFIG_FILE=str(self.folder / "uv.toml"),
            TORCH_CUDA_ARCH_LIST="8.6",
            TMPDIR=str(self.folder / "tmp"),
            PATH="/usr/bin:/bin",
        )

    def offer(self, file):
        (self.index / file.name).unlink(missing_ok=True)
        (self.index / file.name).symlink_to(file)

    def own(self, *arguments, **options):
        """This environment's `opkiln`, with no network."""
        return self.run(self.interpreter, "-m", "opkiln", *arguments, offline=True, **options)

    def evaluate(self, code, **options):
        return self.run(self.interpreter, "-c", f"import torch\n{code}", **options).stdout.strip()

    def files(self):
        """Each of the environment's, with what it holds unless it is large."""
        return {
            path: path.is_file() and path.stat().st_size < 4096 and path.read_bytes()
            for path in self.interpreter.parents[1].rglob("*")
            if "__pycache__" not in path.parts and "torch" not in path.parts
        }
