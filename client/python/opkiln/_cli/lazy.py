"""The builder of a lazy package's files. Installed packages hold this script's path.

call FOLDER FILE        Builds one file for client/lazy/runtime.cpp, and answers on stdin.
resume FOLDER           Starts the background build, and returns at once.
prewarm PACKAGE FILE... Builds the files that a list names, and prints what became of each.
"""

from __future__ import annotations

import os
import signal
import sys


def _detach() -> None:
    """Before anything is imported, since an import waits for it."""
    if os.fork():
        os._exit(0)
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and os.path.exists(f"/proc/self/fd/{descriptor}"):
            os.close(descriptor)


def _import_opkiln() -> None:
    """It need not be in the package's environment."""
    import importlib.util

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("opkiln", f"{package}/__init__.py")
    assert spec and spec.loader
    sys.modules["opkiln"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["opkiln"])


def _main() -> None:
    # The job's own choices must not keep this process from ending, or from seeing a compiler end.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # A scheduler's warnings are for the job.
        signal.signal(number, signal.SIG_IGN)
    for name in [name for name in os.environ if name.startswith("_OPKILN_")]:
        if sys.argv[1] != "prewarm" and not name.startswith("_OPKILN_EARLIER_"):
            del os.environ[name]
    if sys.argv[1] == "resume":
        _detach()
    _import_opkiln()
    from opkiln._cli import context, lazy_actions

    context.end_on_signals()
    try:
        getattr(lazy_actions, sys.argv[1])(*filter(None, sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    _main()
