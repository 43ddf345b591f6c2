"""Wheels, through the environment's own pip or uv, so that its index and proxy settings hold."""

from __future__ import annotations

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Iterable

from opkiln._toolkit import ToolkitError
from opkiln._toolkit.folder import Folder

# These guard the environment, which stays as it is.
_NO_GUARDS = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_CONSTRAINT": "", "UV_CONSTRAINT": os.devnull}


def installer() -> list[str]:
    """`pip install` for this Python, or uv's where it has no pip."""
    # A search for the module would make setuptools take this process for pip, and break a build.
    if any(True for _ in metadata.distributions(name="pip")):
        return [sys.executable, "-m", "pip", "install"]
    # `uv run` sets UV.
    places = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if uv := os.environ.get("UV") or shutil.which("uv", path=places):
        return [uv, "pip", "install", "--python", sys.executable]
    raise ToolkitError(
        f"{sys.executable} has no pip, and uv is not on PATH. Install either, as with"
        " `python -m ensurepip`."
    )


def install(folder: Folder, place: Path, *arguments: str) -> Path:
    command = installer()
    # nvcc finds its parts from its real path, so it must not be a link.
    for_pip = ["--no-user", "--no-compile", "--no-warn-conflicts"]
    command += for_pip if command[0] == sys.executable else ["--link-mode=copy"]
    folder.run(
        [*command, "--only-binary=:all:", "--target", str(place), *arguments],
        _NO_GUARDS,
        "Check that your package index can be reached, and that it has this version.",
    )
    return place


def install_parts(
    folder: Folder, place: Path, cuda: str, parts: Iterable[str], site: Path | None
) -> Path:
    """NVIDIA's wheels do not pin each other, but the extras of `cuda-toolkit` pin them all."""
    torchs = metadata.distributions(name="cuda-toolkit", path=[str(site)] if site else [])
    installed = [each.version for each in torchs]
    release = next((each for each in installed if each.startswith(f"{cuda}.")), f"{cuda}.*")
    return install(folder, place, f"cuda-toolkit[{','.join(parts)}]=={release}")
