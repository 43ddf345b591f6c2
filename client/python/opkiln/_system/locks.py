"""Locks that end with their process, and so cannot go stale."""

from __future__ import annotations

import fcntl
import math
import time

from opkiln._system.messages import say_once


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(descriptor: int, notice: str, seconds: float = math.inf) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_locked := try_lock(descriptor)) and time.monotonic() < deadline:
        say_once(notice)
        time.sleep(0.05)
    return is_locked
