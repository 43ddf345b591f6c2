"""`opkiln enable` and `opkiln disable`: one file in site-packages, which every start runs."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from pathlib import Path

_FILE_NAME = "opkiln-frameworks.pth"
_STARTUP = Path(os.path.abspath(__file__)).parents[1] / "_frameworks" / "startup"


def _places() -> list[Path]:
    """Where the file may be, best first."""
    places = [Path(sysconfig.get_path("purelib"))]
    if site.ENABLE_USER_SITE and sys.prefix == sys.base_prefix:
        user_site = Path(site.getusersitepackages())
        places.insert(0 if user_site in _STARTUP.parents else 1, user_site)
    return [place / _FILE_NAME for place in places]


def _enable(apex: bool) -> str:
    # The test keeps Python quiet if opkiln is uninstalled while it is enabled.
    line = (
        f"import os, sys; os.path.exists({str(_STARTUP / '_opkiln_hooks.py')!a}) and ("
        f"sys.path.insert(0, {str(_STARTUP)!a}), __import__('_opkiln_hooks').install({apex}),"
        " sys.path.pop(0))\n"
    )
    path = _places()[0]
    # Another process may be starting, and must not read half a line.
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        draft.write_text(line)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return f"Enabled for {sys.executable}{', with apex' if apex else ''}, through {path}."


def _disable() -> str:
    found = [path for path in _places() if path.exists()]
    for path in found:
        path.unlink(missing_ok=True)
    return f"{'Disabled' if found else 'It was not enabled'} for {sys.executable}."


if __name__ == "__main__":
    try:
        print(_enable("--apex" in sys.argv) if sys.argv[1] == "enable" else _disable())
    except OSError as error:
        sys.exit(
            f"opkiln: cannot change {os.path.dirname(error.filename or _places()[0])}:"
            f" {error.strerror}. Do this as its owner, or use `opkiln run -- COMMAND`, which"
            " changes no file."
        )
