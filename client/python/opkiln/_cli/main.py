"""Runs the commands that are written in Python, and hands the others to the `opkiln` binary.

The binary has the help of them all. This file imports little, since every command starts here.
"""

from __future__ import annotations

import os
import signal
import sys

from opkiln import Error
from opkiln._cli.context import UsageError, use_environment
from opkiln._system import BINARY, environment
from opkiln._system.messages import UserError

# Each one's module in this folder. If its function of that name returns, the binary goes on.
_COMMANDS = {
    "install": "packages",
    "wheel": "packages",
    "repair": "packages",
    "explain": "packages",
    "run": "installers",
    "toolkit": "toolkit",
    "enable": "enable",
    "disable": "enable",
}
_USAGE_STATUS = 2


def _undo_killed_installs(paths: list[str]) -> None:
    sites = [path for path in paths if path.endswith("-packages") and os.access(path, os.W_OK)]
    if any(name.startswith(".opkiln-") for site in sites for name in os.listdir(site)):
        from opkiln._packages.transaction import recover

        recover(sites)


def _become_binary(arguments: list[str]) -> None:
    is_own = environment.active_python() is None
    if is_own and "--file" not in "".join(arguments):  # Describing it would cost milliseconds.
        paths = ":".join(sys.path)
        os.environ.update(_OPKILN_PYTHON=sys.executable, _OPKILN_PREFIX=sys.prefix)
        os.environ.update(_OPKILN_PACKAGE_DIRS=paths)
    else:  # A list may have been recorded in another environment.
        os.environ["_OPKILN_PYTHON_INCLUDE"] = use_environment().scheme["include"]
    _undo_killed_installs(os.environ["_OPKILN_PACKAGE_DIRS"].split(":"))
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(BINARY, [BINARY, *arguments])
    except OSError as error:
        sys.exit(f"opkiln: cannot run {BINARY}: {error.strerror}; reinstall opkiln")


def _dispatch(command: str, arguments: list[str]) -> None:
    asks_for_help = command != "run" and {"-h", "--help"} & set(arguments)
    if command in _COMMANDS and not asks_for_help:
        module = __import__(f"opkiln._cli.{_COMMANDS[command]}", fromlist=[command])
        getattr(module, command)(arguments)


def main() -> None:
    try:
        _dispatch("".join(sys.argv[1:2]), sys.argv[2:])
        _become_binary(sys.argv[1:])
    except UsageError as error:
        print(f"opkiln: {error}\nRun with --help for usage.", file=sys.stderr)
        sys.exit(_USAGE_STATUS)
    except (UserError, Error, OSError) as error:
        sys.exit(f"opkiln: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
