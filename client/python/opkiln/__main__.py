"""Runs the `opkiln` command for this Python environment."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", "opkiln")
    environment = {
        **os.environ,
        "_OPKILN_PYTHON": sys.executable,
        "_OPKILN_PREFIX": sys.prefix,
        "_OPKILN_PACKAGE_DIRS": ":".join(sys.path),
    }
    if "--file" in "".join(sys.argv):  # A list may have been recorded in another environment.
        import sysconfig

        environment["_OPKILN_PYTHON_INCLUDE"] = sysconfig.get_path("include", "posix_prefix")
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command, [command, *sys.argv[1:]], environment)
    except OSError as error:
        sys.exit(f"opkiln: cannot run {command}: {error.strerror}; reinstall opkiln")


if __name__ == "__main__":
    main()
