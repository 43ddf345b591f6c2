"""Runs first in each build backend that pip or uv starts under `opkiln install`.

Builds are not isolated, so that they see the environment's torch. This does what isolation would
have done for them, in the one place where the project is known before any of its code runs.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Iterable

from opkiln._packages import build_tools
from opkiln._packages.installed import normal_name
from opkiln._packages.quirks import QUIRKS

VARIABLE = "_OPKILN_BUILD_TOOLS"


def _text(name: str) -> str:
    return Path(name).read_text("utf-8", "replace") if os.path.isfile(name) else ""


def _names(setup: str) -> set[str]:
    """What the project may be called. Only an sdist says so for certain."""
    stated = re.findall(r"^Name: (.*)", _text("PKG-INFO"), re.MULTILINE)[:1]
    pattern = r"""(?:name|NAME) *= *["']([\w.-]+)["']"""
    return set(map(normal_name, stated or re.findall(pattern, setup + _text("pyproject.toml"))))


def _declared_tools() -> list[str]:
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    system = toml.loads(_text("pyproject.toml")).get("build-system", {})
    # This backend asks for CMake only when it is isolated.
    needs_cmake = "scikit_build" in system.get("build-backend", "") and not shutil.which("cmake")
    return [*system.get("requires", []), *(["cmake"] if needs_cmake else [])]


def _unmet(requirements: Iterable[str]) -> Iterable[str]:
    from packaging.requirements import Requirement

    for requirement in map(Requirement, requirements):
        version = build_tools.installed_version(requirement.name)
        is_met = version is not None and requirement.specifier.contains(version, prereleases=True)
        applies = requirement.marker is None or requirement.marker.evaluate()
        if applies and not is_met and normal_name(requirement.name) != "torch":
            yield str(requirement)


def _prepare_project(toolkits: Path) -> None:
    setup = _text("setup.py")
    names = _names(setup)
    quirks = [QUIRKS[name] for name in names if name in QUIRKS]
    for name in (name for quirk in quirks for name in quirk.variables):
        os.environ.setdefault(name, "1")
    # Without this, such a setup.py downloads a wheel that was built for some other torch.
    for name in re.findall(r"\b[A-Z][A-Z0-9_]*_FORCE_BUILD\b", setup):
        os.environ.setdefault(name, "TRUE")
    undeclared = [tool for quirk in quirks for tool in quirk.build_tools]
    build_tools.provide(toolkits, _unmet([*_declared_tools(), *undeclared]))
    if "CUDAExtension" in setup and any(Path().rglob("*.cu")):
        with open(os.environ["_OPKILN_JOURNAL"], "a") as journal:
            print(json.dumps({"has_cuda_part": sorted(names)}), file=journal)


def prepare() -> None:
    is_backend = sys.argv[0] == "-c" or sys.argv[0].endswith("_in_process.py")
    if is_backend and any(map(os.path.isfile, ["setup.py", "pyproject.toml"])):
        try:
            _prepare_project(Path(os.environ.pop(VARIABLE)))
        except Exception as error:
            # Python would print it and go on, to a build that fails with less to say.
            print(f"ERROR: cannot get the tools for this build: {error}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)
