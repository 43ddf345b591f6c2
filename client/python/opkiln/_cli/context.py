"""What every command of this folder starts with."""

from __future__ import annotations

import os
import signal

from opkiln._system.environment import Environment, active_python
from opkiln._system.messages import UserError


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
    """A job that is cancelled then cleans up as after Ctrl-C."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
