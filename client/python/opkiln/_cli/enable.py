"""`opkiln enable` and `opkiln disable`: one file in site-packages, which every start runs."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Callable

from opkiln._cli.context import use_environment
from opkiln._system.environment import Environment
from opkiln._system.messages import UserError

_FILE_NAME = "opkiln-frameworks.pth"
_STARTUP = Path(os.path.abspath(__file__)).parents[1] / "_frameworks" / "startup"


def _places(environment: Environment) -> list[Path]:
    """Where the file may be, best first."""
    places = [Path(environment.scheme["purelib"])]
    if environment.user_site and environment.prefix == environment.base_prefix:
        user_site = Path(environment.user_site)
        places.insert(0 if user_site in _STARTUP.parents else 1, user_site)
    return [place / _FILE_NAME for place in places]


def _enable(environment: Environment, apex: bool) -> str:
    # The test keeps Python quiet if opkiln is uninstalled while it is enabled.
    line = (
        f"import os, sys; os.path.exists({str(_STARTUP / '_opkiln_hooks.py')!a}) and ("
        f"sys.path.insert(0, {str(_STARTUP)!a}), __import__('_opkiln_hooks').install({apex}),"
        " sys.path.pop(0))\n"
    )
    path = _places(environment)[0]
    # Another process may be starting, and must not read half a line.
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        draft.write_text(line)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return f"Enabled for {environment.python}{', with apex' if apex else ''}, through {path}."


def _disable(environment: Environment) -> str:
    found = [path for path in _places(environment) if path.exists()]
    for path in found:
        path.unlink(missing_ok=True)
    return f"{'Disabled' if found else 'It was not enabled'} for {environment.python}."


def _switch(change: Callable[[Environment], str]) -> None:
    environment = use_environment()
    try:
        print(change(environment))
    except OSError as error:
        raise UserError(
            f"cannot change {os.path.dirname(error.filename or _places(environment)[0])}:"
            f" {error.strerror}. Do this as its owner, or use `opkiln run -- COMMAND`, which"
            " changes no file."
        ) from None
    sys.exit()


def enable(arguments: list[str]) -> None:
    if arguments in ([], ["--apex"]):
        _switch(lambda environment: _enable(environment, apex=bool(arguments)))


def disable(arguments: list[str]) -> None:
    if not arguments:
        _switch(_disable)
