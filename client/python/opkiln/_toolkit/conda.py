"""Packages of conda-forge. The user's own client comes first, since it knows their mirrors."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Sequence

from opkiln._toolkit import wheels
from opkiln._toolkit.folder import Folder

_REMEDY = "Check that conda-forge can be reached, and that it has this version."


def _client() -> str | None:
    # The clients' shell hooks set these variables, and may leave the programs off PATH.
    names = [os.environ.get("MAMBA_EXE"), "micromamba", "mamba", os.environ.get("CONDA_EXE")]
    return next(filter(None, map(shutil.which, filter(None, [*names, "conda"]))), None)


def install(folder: Folder, place: Path, specs: Sequence[str]) -> None:
    if client := _client():
        options = ["--yes", "--override-channels", "--channel", "conda-forge"]
        folder.run([client, "create", *options, "--prefix", str(place), *specs], {}, _REMEDY)
        return
    library = wheels.install(folder, folder.scratch / f"rattler-{place.name}", "py-rattler")
    script = Path(__file__).with_name("conda_installer.py")
    command = [sys.executable, str(script), *specs, str(place)]
    folder.run(command, {"PYTHONPATH": str(library)}, _REMEDY)
