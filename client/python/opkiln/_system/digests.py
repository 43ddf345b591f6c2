"""Digests of small files."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path


def digest_of(file: Path) -> str | None:
    """None where it cannot be read."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return None
