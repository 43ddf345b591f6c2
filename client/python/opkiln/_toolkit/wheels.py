"""Wheels, through the environment's own pip or uv, so that its index and proxy settings hold."""

from __future__ import annotations

import json
import os
from importlib import metadata
from pathlib import Path
from typing import Iterable

from opkiln._system.environment import Environment
from opkiln._system.installer import INSIDE_INSTALL, SOURCE_OPTIONS, find_installer
from opkiln._toolkit.folder import Folder

# These guard the environment, which stays as it is.
_NO_GUARDS = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_CONSTRAINT": "", "UV_CONSTRAINT": os.devnull}


def install(folder: Folder, place: Path, *arguments: str) -> Path:
    installer = find_installer(Environment(os.environ.get("_OPKILN_PYTHON")))
    options = json.loads(os.environ.get(SOURCE_OPTIONS, "[]"))
    command = [*installer.command_for_folder(str(place)), *options]
    # nvcc finds its parts from its real path, so it must not be a link.
    command += ["--link-mode=copy"] if installer.uv else []
    folder.run(
        [*command, "--only-binary=:all:", *arguments],
        {**_NO_GUARDS, INSIDE_INSTALL: "1"},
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
