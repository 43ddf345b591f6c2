"""Whether what an install has built is whole, and loads."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Collection

from opkiln._packages import InstallError
from opkiln._packages.diagnosis import diagnose
from opkiln._packages.installed import read_package
from opkiln._packages.undo import Installed
from opkiln._toolkit.folder import say

_DRIVER_IS_MISSING = "libcuda.so.1: cannot open"


def _require_cuda_part(package: Installed) -> None:
    is_wanted = os.environ.get("FORCE_CUDA") == "1" and os.environ.get("FORCE_ONLY_CPU") != "1"
    libraries = read_package(package.distribution).libraries
    # A package that brings its CUDA sources builds them when it is used.
    builds_later = any(file.suffix == ".cu" for file in package.files())
    if is_wanted and not builds_later and not any(each.has_device_code for each in libraries):
        raise InstallError(
            f"{package.name} left out its CUDA part. Its setup.py may ask for a GPU or for a"
            " variable: see its instructions. To accept it as it is, set FORCE_CUDA=0."
        )


def _module_name(library: Path) -> str:
    parts = [library.name.partition(".")[0]]
    for folder in library.parents:
        if not (folder / "__init__.py").exists():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _load_each(files: list[str], environment: dict[str, str]) -> dict[str, str | None]:
    trial = subprocess.run(
        [sys.executable, "-m", "opkiln._packages.loading"],
        input=json.dumps({file: _module_name(Path(file)) for file in files}),
        capture_output=True,
        text=True,
        errors="replace",
        env=environment,
        cwd="/",  # Not the project's, whose sources would be imported.
    )
    if trial.returncode != 0:
        raise InstallError(f"torch does not import any more:\n{diagnose(trial.stderr)}")
    return dict(json.loads(trial.stdout.splitlines()[-1]))


def check_built(
    added: list[Installed], with_cuda_part: Collection[str], environment: dict[str, str]
) -> None:
    """`environment` is the user's own, without what was added for the build."""
    files = []
    for package in added:
        if package.name in with_cuda_part:
            _require_cuda_part(package)
        if package.was_built_here:
            files += [library.path for library in read_package(package.distribution).libraries]
    for file, fault in _load_each(files, environment).items() if files else ():
        name = os.path.basename(file)
        if fault and _DRIVER_IS_MISSING not in fault:
            raise InstallError(
                f"{name} was built, but does not load:\n{fault}\n"
                "This release may not support your torch. Try a newer one."
            )
        say(f"{name} needs NVIDIA's driver, so it was not tried here" if fault else f"{name} loads")
