"""What every command of this folder starts with."""

from __future__ import annotations

import os
import signal
import time

from opkiln._system.environment import Environment, active_python
from opkiln._system.messages import UserError

_SECONDS_TO_CLEAN_UP = 5


class UsageError(UserError):
    pass


def use_environment(python: str | None = None) -> Environment:
    """Also tells the binary, and all that runs it, which environment is meant."""
    found = Environment(python or active_python())
    os.environ.update(
        _OPKILN_PYTHON=found.python,
        _OPKILN_PREFIX=found.prefix,
        _OPKILN_PACKAGE_DIRS=":".join(found.paths),
    )
    return found


def end_on_signals() -> None:
    """A job that is cancelled cleans up as after Ctrl-C, and a repeated Ctrl-C lets it."""
    quiet_until = 0.0

    def interrupt(*_: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _SECONDS_TO_CLEAN_UP
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
