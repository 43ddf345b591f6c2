"""NVIDIA's real compilers, installed on first use into a folder that all checkouts share."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = Path.home() / ".cache" / "opkiln-tests"

WHEELS = {
    "11.8": ["nvrtc-cu11==11.8.89", "runtime-cu11==11.8.89"],
    "12.9": ["nvrtc-cu12==12.9.86", "runtime-cu12==12.9.79", "cccl-cu12==12.9.27"],
    "13.0": [
        "nvrtc==13.0.88",
        "runtime==13.0.96",
        "cccl==13.0.85",
        "nvcc==13.0.88",
        "crt==13.0.88",
    ],
}


def installed(name, command):
    """The folder, once `command` followed by its path has filled it."""
    folder, done = HOME / name, HOME / f"{name}.done"
    # Another checkout must not empty a folder that this one is using.
    recipe = f"{sys.implementation.cache_tag} {command[1:]}".replace(str(ROOT), "")
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists() or done.read_text() != recipe:
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run([*command, folder], check=True)
            done.write_text(recipe)
    return folder


def packages(name, *arguments):
    """A folder for sys.path, which `pip install` with these arguments has filled."""
    uv = Path(sys.executable).with_name("uv")
    return installed(name, [uv, "pip", "install", "-q", *map(str, arguments), "-t"])


def site_packages(version):
    """That version's wheels, as pip lays them out."""
    wheels = [f"nvidia-cuda-{name}" for name in WHEELS[version]]
    wheels += ["nvidia-nvvm==13.0.88"] if version == "13.0" else []
    return packages(f"cuda-{version}", "--no-deps", *wheels)


def conda_package(name, version):
    """A conda environment with one package of conda-forge and what it needs."""
    install = [sys.executable, ROOT / "client/python/opkiln/_toolkit/conda_installer.py"]
    return installed(f"{name}-{version}", [*install, f"{name} {version}.*"])


def python_38():
    """From pyenv or PATH, else from conda-forge."""
    found = [*Path.home().glob(".pyenv/versions/3.8*/bin/python"), shutil.which("python3.8")]
    return found[0] or conda_package("python", "3.8") / "bin/python"


def nvrtc(version):
    if version not in WHEELS:
        return conda_package("cudatoolkit", version) / "lib" / "libnvrtc.so"
    (library,) = site_packages(version).glob("nvidia/*/lib/libnvrtc.so.*")
    return library


def nvcc():
    return site_packages("13.0") / "nvidia/cu13/bin/nvcc"
