"""`install.py install ARGS...` and `install.py repair PACKAGE...`, which those commands become."""

import signal
import sys

from opkiln._packages import InstallError, install
from opkiln._toolkit import ToolkitError

if __name__ == "__main__":
    # A job that is cancelled also leaves the environment as it was.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        (install.install if sys.argv[1] == "install" else install.repair)(sys.argv[2:])
    except (InstallError, ToolkitError, OSError) as error:
        sys.exit(f"opkiln: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
