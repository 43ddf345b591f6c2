"""This machine's GPUs and CPU, and which GPU runs which code. Targets are named as by nvcc."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from pathlib import Path

from opkiln import _native

_LIST_GPUS = """
import sys
sys.path.insert(0, sys.argv[1])
from opkiln import _native
print("\\n" + ascii(_native.list_gpus()))
"""


def parse_targets(text: str) -> list[str]:
    """Gives sm_80, sm_90 and compute_90 for "8.0;9.0+PTX". Raises opkiln.Error at a bad entry."""
    return _native.parse_targets(text)


def serves(target: str, gpu: str) -> bool:
    """Whether code for `target`, such as sm_90a or compute_80, runs on a GPU such as sm_86."""
    return _native.target_serves(target, gpu)


def visible_gpus() -> list[tuple[str, str]]:
    """Each one's name and target. Another process asks, since CUDA does not survive a fork."""
    site = Path(os.path.abspath(__file__)).parents[2]
    listing = subprocess.run([sys.executable, "-S", "-c", _LIST_GPUS, site], capture_output=True)
    if listing.returncode != 0:
        cause = listing.stderr.decode(errors="replace").strip() or f"status {listing.returncode}"
        raise _native.Error(f"cannot list the GPUs ({cause}). Check the driver with nvidia-smi.")
    return list(map(tuple, ast.literal_eval(listing.stdout.splitlines()[-1].decode())))


def cpu_features() -> list[str]:
    """Spelled as after the compilers' -m."""
    return _native.cpu_features()
