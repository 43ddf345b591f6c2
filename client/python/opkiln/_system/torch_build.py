"""What the installed torch was built as, read from its files: an import takes seconds."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple


class TorchBuild(NamedTuple):
    folder: Path
    version: str
    cuda: str | None  # "12.8", or None in a build for the CPU or for ROCm.


def find_torch() -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    if not (folder / "version.py").is_file():
        return None
    text = (folder / "version.py").read_text("utf-8")
    version = re.search(r"""^__version__\b.*= *['"](.*)['"]""", text, re.MULTILINE)
    cuda = re.search(r"""^cuda\b.*= *['"](\d+\.\d+)""", text, re.MULTILINE)
    return TorchBuild(folder, version[1] if version else "", cuda[1] if cuda else None)
