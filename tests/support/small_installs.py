"""Environments whose torch is a version and one library, and an index of small packages for them.

Real pip and uv install there in a second, with no network.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from importlib import metadata
from pathlib import Path

from support import toolchains
from support.user import User

UV = Path(sys.executable).with_name("uv")
MACHINE = os.uname().machine

# Builds each C, C++ or CUDA file in `sources` into one library, and starts faster than setuptools.
BACKEND = """
import os, pathlib, subprocess, tempfile, zipfile

about = {}
exec(pathlib.Path("setup.py").read_text(), about)
stem = f"{about['name']}-{about['version']}"
lines = ["Metadata-Version: 2.1", f"Name: {about['name']}", f"Version: {about['version']}"]
lines += [f"Requires-Dist: {each}" for each in about.get("needs", ())]


def get_requires_for_build_wheel(config_settings=None):
    return about.get("asks_for", [])


def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{folder}/{stem}.dist-info")
    pathlib.Path(folder, f"{stem}.dist-info/METADATA").write_text("\\n".join(lines))
    return f"{stem}.dist-info"


def build_wheel(folder, config_settings=None, metadata_directory=None):
    about.get("before", lambda: None)()
    made = (it for end in ("p[yc]", "so*") for it in pathlib.Path(about["name"]).glob(f"*.{end}"))
    files = {str(path): path.read_bytes() for path in made}
    flags = [*about.get("flags", ()), *(f"-D{k}={v}" for k, v in (config_settings or {}).items())]
    objects = [f"{tempfile.mkdtemp()}/unit.o" for _ in about.get("sources", ())]
    for source, made in zip(about.get("sources", ()), objects):
        compiler = ["nvcc", "-Xcompiler"] if source.endswith(".cu") else ["gcc"]
        subprocess.run([*compiler, "-fPIC", *flags, "-c", source, "-o", made], check=True)
    if objects:
        library = f"{tempfile.mkdtemp()}/lib.so"
        link = ["gcc", "-shared", *objects, "-o", library, *about.get("link", ())]
        subprocess.run(link, check=True)
        files[f"{about['name']}/lib.so"] = pathlib.Path(library).read_bytes()
    tag = f"py3-none-linux_{os.uname().machine}" if objects else "py3-none-any"
    info = f"{stem}.dist-info"
    files[f"{info}/METADATA"] = "\\n".join(lines)
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\nTag: {tag}\\n"
    files[f"{info}/RECORD"] = "".join(f"{it},,\\n" for it in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{stem}-{tag}.whl", "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return f"{stem}-{tag}.whl"
"""
PYPROJECT = '[build-system]\nrequires = {}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
# The library calls a function that only one release of torch has, as real extensions do.
FOR_TORCH = """
import torch
flags = [f"-DRELEASE={torch.release}"]
link = [f"-L{torch.__path__[0]}/lib", "-lc10"]
"""
EXTENSION = """
#define JOINED(a, b) a##b
#define CALL(release) JOINED(aoti_torch_release_, release)()
#ifndef OPTION
#define OPTION 0
#endif
int CALL(RELEASE);
int release(void) { return CALL(RELEASE); }
int option(void) { return OPTION; }
"""
LOADER = "import ctypes, torch\nlib = ctypes.CDLL(__path__[0] + '/lib.so')\n"
TORCH = "import ctypes\nfrom .version import *\nctypes.CDLL(__path__[0] + '/lib/libc10.so')\n"


def pip_of(version):
    """The folder that has it."""
    if version == "pip":
        return Path(metadata.distribution("pip").locate_file(""))
    return toolchains.packages(version, "--python", sys.executable, version.replace("-", "=="))


class Index:
    """A simple index in a folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.url = self.folder.as_uri()

    def offer(self, name, file):
        (self.folder / name).mkdir(exist_ok=True)
        path = Path(shutil.move(file, self.folder / name / Path(file).name))
        links = (f'<a href="{it.name}">{it.name}</a>' for it in path.parent.glob(f"{name}-*"))
        (path.parent / "index.html").write_text("<!DOCTYPE html>" + "".join(links))
        return path

    def wheel(self, name, version, files=None, needs=(), tag="py3-none-any"):
        info = f"{name}-{version}.dist-info"
        about = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
        files = {
            **(files or {f"{name}/__init__.py": f"version = '{version}'\n"}),
            f"{info}/METADATA": "\n".join([*about, *(f"Requires-Dist: {it}" for it in needs)]),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{it},,\n" for it in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(self.folder / f"{name}-{version}-{tag}.whl", "w") as archive:
            for path, data in files.items():
                archive.writestr(path, data)
        return self.offer(name, archive.filename)

    def _library(self, code, *flags):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", "made.so", *flags]
        subprocess.run(command, input=code.encode(), cwd=self.folder, check=True)
        return (self.folder / "made.so").read_bytes()

    def _c10(self, release):
        code = f"int aoti_torch_release_{release}(void) {{ return {release}; }}"
        library = self._library(code, "-Wl,-soname,libc10.so")
        (self.folder / "libc10.so").write_bytes(library)
        return library

    def torch(self, release, cuda=None, needs=()):
        """Its version is `release`.0."""
        about = f"__version__ = '{release}.0'\ncuda = {cuda!r}\nrelease = {release}\n"
        files = {"torch/__init__.py": TORCH, "torch/version.py": about}
        files["torch/lib/libc10.so"] = self._c10(release)
        return self.wheel("torch", f"{release}.0", files, needs)

    def prebuilt(self, name, version, release, needs=(), python=LOADER):
        """A wheel of an extension that was built for that torch."""
        self._c10(release)
        library = self._library(EXTENSION, f"-DRELEASE={release}", "-L.", "-lc10")
        files = {f"{name}/__init__.py": python, f"{name}/lib.so": library}
        return self.wheel(name, version, files, needs, f"py3-none-manylinux2014_{MACHINE}")

    def project(self, name, version="1.0", setup="", files=None, requires=(), native=True):
        """A source folder. `setup` may set needs, asks_for, sources, flags, link and before."""
        start = f"name, version = {name!r}, {version!r}\n"
        start += f"{FOR_TORCH}sources, needs = ['lib.c'], ['torch']\n" if native else ""
        texts = {
            "setup.py": start + textwrap.dedent(setup),
            "backend.py": BACKEND,
            "pyproject.toml": PYPROJECT.format(list(requires)),
            f"{name}/__init__.py": LOADER if native else f"version = '{version}'\n",
            **({"lib.c": EXTENSION} if native else {}),
            **(files or {}),
        }
        folder = self.folder.with_name(f"{self.folder.name}-sources") / f"{name}-{version}"
        for path, text in texts.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        return folder

    def sdist(self, name, version="1.0", **options):
        folder = self.project(name, version, **options)
        (folder / "PKG-INFO").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        with tarfile.open(self.folder / f"{folder.name}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        return self.offer(name, archive.name)


def sha256(path):
    return f"--hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


class Venv(User):
    """`tool` is "uv", "pip", or a release such as "pip-22.0.2"."""

    def __init__(self, folder, index, tool, python=sys.executable):
        super().__init__(folder)
        self.index, self.prefix = index, self.folder / "venv"
        subprocess.run([python, "-m", "venv", "--without-pip", self.prefix], check=True)
        self.interpreter = self.prefix / "bin/python"
        (self.site,) = self.prefix.glob("lib/*/site-packages")
        if tool != "uv":
            (self.site / "pip").symlink_to(pip_of(tool) / "pip")
        # opkiln and its dependencies can be imported, and no installer takes them for installed.
        own = self.folder / "own"
        own.mkdir()
        (own / "opkiln").symlink_to(toolchains.ROOT / "build/site/opkiln")
        (own / "packaging").symlink_to(metadata.distribution("packaging").locate_file("packaging"))
        (self.site / "own.pth").write_text(str(own))
        for name in ("ninja", "packaging", "wheel"):  # These builds need none of the usual tools.
            self.write(f"{self.site}/{name}-99.dist-info/METADATA", f"Name: {name}\nVersion: 99\n")
        (self.folder / "tmp").mkdir()
        # The machine's toolkit is then proved once, and not in every test.
        (proofs := toolchains.HOME / "proofs").mkdir(parents=True, exist_ok=True)
        (self.folder / "data/opkiln").mkdir(parents=True)
        (self.folder / "data/opkiln/proofs").symlink_to(proofs)
        self.env = {k: v for k, v in self.env.items() if not k.startswith(("PIP_", "UV_"))}
        self.env.update(
            PIP_CONFIG_FILE=os.devnull,
            PIP_INDEX_URL=index.url,
            PIP_CACHE_DIR=str(self.folder / "pip-cache"),
            PIP_DISABLE_PIP_VERSION_CHECK="1",
            UV=str(UV),
            UV_DEFAULT_INDEX=None,
            UV_INDEX_URL=index.url,
            UV_CACHE_DIR=str(self.folder / "uv-cache"),
            UV_PYTHON_DOWNLOADS="never",
            VIRTUAL_ENV=str(self.prefix),
            TORCH_CUDA_ARCH_LIST=None,
            TMPDIR=str(self.folder / "tmp"),
        )
        self.installer = [UV, "pip"] if tool == "uv" else [self.interpreter, "-m", "pip"]

    def plain(self, *arguments, **options):
        """Installs without opkiln."""
        return self.run(*self.installer, "install", *arguments, **options)

    def own(self, *arguments, **options):
        return self.run(self.interpreter, "-m", "opkiln", *arguments, **options)

    def value(self, expression, **options):
        code = f"import {expression.partition('.')[0]}; print({expression})"
        return self.run(self.interpreter, "-B", "-c", code, cwd="/", **options).stdout.strip()

    def files(self, top=None):
        """Every file and folder, with what it holds. Any Python may write bytecode at any time."""
        found = {}
        for parent, folders, names in os.walk(top or self.prefix):
            folders[:] = [name for name in folders if name != "__pycache__"]
            found[parent] = None
            for path in (Path(parent, name) for name in names if name != ".lock"):  # That is uv's.
                found[str(path)] = os.readlink(path) if path.is_symlink() else path.read_bytes()
        return found
