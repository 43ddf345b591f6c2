"""What builds need and the environment lacks. It stays in the folder of toolkits."""

from __future__ import annotations

import hashlib
import os
import shutil
import site
import sys
from importlib import metadata
from pathlib import Path
from typing import Iterable

from opkiln._toolkit import wheels
from opkiln._toolkit.folder import locked

# With `packaging` here, backend.py can judge a project's own list. Without ninja, torch compiles
# one file at a time.
USUAL = ("ninja", "packaging", "setuptools", "wheel")


def installed_version(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def provide(toolkits: Path, requirements: Iterable[str]) -> None:
    """Makes them importable and runnable, here and in the programs that this one starts."""
    wanted = sorted(set(requirements))
    if not wanted:
        return
    digest = hashlib.sha256(" ".join([sys.implementation.cache_tag, *wanted]).encode())
    tools = toolkits / f"build-tools-{digest.hexdigest()[:16]}"

    def fill(place: Path) -> Path:
        wheels.install(folder, place, "--quiet", *wanted)
        # A tool may depend on torch, and the environment's must be the one that is found.
        for path in [*place.glob("torch"), *place.glob("torch-*")]:
            shutil.rmtree(path)
        # Scripts name the Python that installed them, and other environments use them too.
        for script in place.glob("bin/*"):
            first, _, rest = script.read_bytes().partition(b"\n")
            if first.startswith(b"#!") and b"python" in first:
                script.write_bytes(b"#!/usr/bin/env python3\n" + rest)
        return place

    if not tools.exists():
        with locked(toolkits) as folder:
            folder.ensure(tools.name, fill)
    sys.path.insert(0, str(tools))
    site.addsitedir(str(tools))
    for name, path in (("PYTHONPATH", tools), ("PATH", tools / "bin")):
        os.environ[name] = os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
