"""Compares a shim with what the sources of the native module that it replaces bind."""

from __future__ import annotations

import os
import re
from types import ModuleType
from typing import Iterable


def bound_names(sources: Iterable[str]) -> set[str]:
    """The functions and methods that these files give to pybind11."""
    names = set()
    for path in sources:
        if path.endswith(".cpp") and os.path.exists(path):
            with open(path, encoding="utf-8", errors="replace") as source:
                names.update(re.findall(r'\.def\(\s*"(\w+)"', source.read()))
    return names


def missing_from(shim: ModuleType, names: Iterable[str]) -> list[str]:
    owners = [shim, *(value for value in vars(shim).values() if isinstance(value, type))]
    return sorted(name for name in names if not any(hasattr(owner, name) for owner in owners))
