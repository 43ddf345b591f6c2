"""Ops under torch.compile. Every import of opkiln reads this file, so the rest is in calls.py."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# torch.compile passes only constants to the functions that it runs while it traces. So there, an op
# goes by its name in this table of weak references.
traced_names: dict[str, Callable[[], Any]] = {}
