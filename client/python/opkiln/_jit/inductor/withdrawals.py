"""Inductor keeps copies of what the store gave it, and a withdrawal must reach those too."""

from __future__ import annotations

import contextlib
import fcntl
import re
import shutil
from pathlib import Path

from opkiln import _native
from opkiln._jit.store import ask

# Inductor's libraries, and the winners of its tuning.
_HASHED_FILE = re.compile(r"[a-z0-9]{50,}\.(.*\.)?(so|best_config)")


def drop_inductors_copies(cache_folder: str) -> None:
    """Once for each withdrawal. Nothing says which copy it is, and the store has all the others."""
    withdrawn = set((ask(_native.withdrawals, b"inductor") or b"").split())
    if not withdrawn:
        return
    folder = Path(cache_folder)
    with contextlib.suppress(OSError), open(folder / "opkiln-withdrawals", "a+b") as heeded:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            fcntl.flock(heeded, fcntl.LOCK_EX)
        heeded.seek(0)
        if new := withdrawn - set(heeded.read().split()):
            for name in ("fxgraph", "aotautograd"):
                shutil.rmtree(folder / name, ignore_errors=True)
            for path in folder.glob("??/*"):
                if _HASHED_FILE.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            heeded.writelines(each + b"\n" for each in new)
