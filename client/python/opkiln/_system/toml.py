"""TOML files, which the standard library reads from Python 3.11 on."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

from opkiln._system.messages import UserError


def read_toml(path: Path) -> dict[str, Any]:
    """A file that is not there is empty."""
    if not path.is_file():
        return {}
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    try:
        return dict(toml.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
