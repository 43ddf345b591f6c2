"""Locks that end with their process, and so cannot go stale."""

from __future__ import annotations

import fcntl


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
