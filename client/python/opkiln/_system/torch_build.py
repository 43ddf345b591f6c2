"""What an installed torch was built as, read from its files: an import takes seconds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, Sequence

from opkiln import _native


class TorchBuild(NamedTuple):
    folder: Path
    version: str
    cuda: str | None  # "12.8", or None in a build for the CPU or for ROCm.
    commit: str


def find_torch(paths: Sequence[str]) -> TorchBuild | None:
    """The first in these import folders."""
    found = _native.find_torch([os.fsencode(os.path.abspath(path)) for path in paths])
    return TorchBuild(Path(found[0]), found[1], found[2] or None, found[3]) if found else None
