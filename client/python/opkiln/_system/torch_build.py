"""What an installed torch was built as, read from its files: an import takes seconds."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import NamedTuple, Sequence

from opkiln import _native


class TorchBuild(NamedTuple):
    folder: Path
    version: str
    cuda: str | None  # "12.8", or None in a build for the CPU or for ROCm.
    commit: str


def find_torch(paths: Sequence[str] | None = None) -> TorchBuild | None:
    """The first in these import folders; by default the one that this interpreter would import."""
    if paths is None:
        # An editable torch may be in no folder of sys.path.
        spec = importlib.util.find_spec("torch")
        paths = [str(Path(spec.origin).parents[1])] if spec and spec.origin else []
    found = _native.find_torch([os.fsencode(os.path.abspath(path)) for path in paths])
    return TorchBuild(Path(found[0]), found[1], found[2] or None, found[3]) if found else None
