"""FlashInfer has Triton use the ptxas on PATH, for GPUs that Triton's own may be too old for.

Its version is part of each Triton key, so a node with no toolkit would miss all those kernels.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

_VARIABLE = "TRITON_PTXAS_BLACKWELL_PATH"


def _release(ptxas: str | Path) -> list[int]:
    found = re.findall(rb"release (\d+)\.(\d+)", subprocess.check_output([ptxas, "--version"]))
    return [int(number) for number in found[0]]


def keep_tritons_ptxas(module: Any) -> None:
    """Where it is no older, and the user has not chosen."""
    is_users = f"{_VARIABLE}=".encode() in Path("/proc/self/environ").read_bytes()
    own = Path(sys.modules["triton"].__path__[0], "backends/nvidia/bin/ptxas-blackwell")
    chosen = os.environ.get(_VARIABLE)
    if chosen and not is_users and own.exists() and _release(own) >= _release(chosen):
        del os.environ[_VARIABLE]
