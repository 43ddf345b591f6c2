"""This machine's GPUs, and lists of GPUs. Targets are named as by nvcc."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from opkiln import _native

_LIST_GPUS = """
import sys
sys.path.insert(0, sys.argv[1])
from opkiln import _native
print("\\n", *(target for _, target in _native.list_gpus()))
"""


def visible_gpus() -> list[str]:
    """Each one's target. Another process asks, since CUDA does not survive a fork."""
    site = Path(os.path.abspath(__file__)).parents[2]
    listing = subprocess.run([sys.executable, "-S", "-c", _LIST_GPUS, site], capture_output=True)
    if listing.returncode != 0:
        cause = listing.stderr.decode(errors="replace").strip() or f"status {listing.returncode}"
        raise _native.Error(f"cannot list the GPUs ({cause}). Check the driver with nvidia-smi.")
    return listing.stdout.splitlines()[-1].decode().split()


def is_list(text: str | None) -> bool:
    """As opposed to a way of saying "this machine's"."""
    return (text or "").strip(" \t\r\n,;'\"\\").lower() not in ("", "native", "auto")


def capability(target: str) -> int:
    """90 for sm_90a."""
    return int(target.partition("_")[2].rstrip("af"))


def torch_spelling(targets: Sequence[str]) -> str:
    def spell(target: str) -> str:
        major, minor = divmod(capability(target), 10)
        suffix = target[-1].strip("0123456789")
        return f"{major}.{minor}{suffix}{'+PTX' * target.startswith('compute')}"

    spelled = list(map(spell, sorted(targets, key=capability)))
    return ";".join(each for each in spelled if f"{each}+PTX" not in spelled)
