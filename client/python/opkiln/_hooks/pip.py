"""Has a `pip install` that runs under the hooks get its source builds from opkiln."""

from __future__ import annotations

import os
import re
import sys
from types import ModuleType


def patch_install(module: ModuleType) -> None:
    is_command = re.search(r"(^|/)(pip[\d.]*|pip/__main__\.py)$", sys.argv[0])
    words = set(sys.argv[1:])
    # ensurepip's is in a wheel, and one that fills a build's environment has a tracker.
    is_users = ".whl/" not in str(module.__file__) and "PIP_BUILD_TRACKER" not in os.environ
    if is_command and is_users and "install" in words and not words & {"-h", "--help", "help"}:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        script = os.path.join(package, "_cli", "from_pip.py")
        os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])
