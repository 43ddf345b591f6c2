"""`toolkit.py install|path [X.Y]`, which `opkiln toolkit` becomes once it has checked the words."""

import signal
import sys

from opkiln._toolkit import ToolkitError, commands

if __name__ == "__main__":
    action = commands.install if sys.argv[1] == "install" else commands.path
    try:
        action(sys.argv[2] if len(sys.argv) > 2 else None)
    except ToolkitError as error:
        sys.exit(f"opkiln: {error}")
    except OSError as error:
        sys.exit(f"opkiln: {error}. Set XDG_DATA_HOME to a folder of yours with 2 GB of room.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
