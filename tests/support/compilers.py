"""A $CXX that a test can watch, hold up and break."""

import os
import signal
from pathlib import Path

from support.node import wait_until

WRAPPER = """\
#!/bin/sh
case " $* " in *" -c "*)
  here=$(dirname "$0")
  echo $$ >> "$here/started"
  [ -e "$here/before" ] && . "$here/before"
  while [ -e "$here/gate" ]; do sleep 0.02; done
  g++ "$@" || exit
  [ -e "$here/after" ] && . "$here/after"
  exit 0
esac
exec g++ "$@"
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


class WatchedCompiler:
    """Becomes the node's $CXX. Only compiles are watched, not questions or links."""

    def __init__(self, node):
        self.path = node.write("watched/cxx", WRAPPER)
        self.path.chmod(0o755)
        node.env["CXX"] = str(self.path)

    def hold(self):
        self.path.with_name("gate").touch()

    def release(self):
        self.path.with_name("gate").unlink()

    def does(self, when, script):
        """Runs shell code "before" or "after" each compile."""
        self.path.with_name(when).write_text(script)

    def started(self):
        """The process id of each compile so far."""
        log = self.path.with_name("started")
        return [int(line) for line in log.read_text().split()] if log.exists() else []

    def wait_for(self, count):
        wait_until(lambda: len(self.started()) >= count)
        return self.started()[count - 1]
