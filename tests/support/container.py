"""A node in namespaces of its own, with an empty root that holds the system's programs, this
checkout and the node's folder. Its /tmp is not the machine's, and all in it ends with it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.node import Node

CHECKOUT = Path(__file__).resolve().parents[2]

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


def layout(shared):
    words = ["--die-with-parent", "--unshare-pid", "--proc", "/proc", "--dev", "/dev"]
    words += ["--dev-bind-try", "/dev/fuse", "/dev/fuse"]
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):
        words += ["--perms", "1777", "--tmpfs", folder]
    # Not the checkout's own folder, which may be closed to other users.
    ours = filter(Path.is_dir, CHECKOUT.iterdir())
    for folder in ("/usr", "/etc", "/bin", "/lib", "/lib64", sys.base_prefix, *ours):
        words += ["--dir", folder, "--ro-bind-try", folder, folder]
    for folder in (*shared, *CHECKOUT.glob("build-*/reports")):  # Sanitizers write to those.
        words += ["--dir", folder, "--bind", folder, folder]
    return words


class Container(Node):
    """Programs run as `user`, which is root unless set, and need not be in /etc/passwd."""

    def __init__(self, folder, shared=(), **variables):
        super().__init__(folder, **variables)
        self.folder.chmod(0o755)
        self.user = 0
        report, writer = os.pipe()
        self.keeper = subprocess.Popen(
            ["bwrap", "--info-fd", str(writer), *layout([self.folder, *shared]), "cat"],
            pass_fds=[writer],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        os.close(writer)
        with open(report) as text:
            self.init = json.load(text)["child-pid"]
        self.keeper.stdin.write(b"ready\n")
        assert self.keeper.stdout.readline()

    def start(self, *command, cwd=None, user=None, **variables):
        user = self.user if user is None else user
        enter = ["/usr/bin/nsenter", "--target", self.init, "--mount", "--pid"]
        become = ["/usr/bin/setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return super().start(
            *enter, "/usr/bin/env", "-C", cwd or self.folder, *become, *command, **variables
        )

    def as_admin(self, *command):
        return self.run(*command, user=0, PATH="/usr/bin:/bin")

    def mount(self, folder, options="size=64m"):
        """Covers `folder` with a new file system, which anyone may write."""
        self.inside(folder).mkdir(exist_ok=True)
        self.as_admin("mount", "-t", "tmpfs", "-o", options, "tmpfs", folder)

    def remount(self, folder, options):
        self.as_admin("mount", "-o", f"remount,{options}", folder)

    def inside(self, path):
        """Where the test finds one of the container's paths."""
        return Path(f"/proc/{self.init}/root{path}")

    def stop(self):
        os.kill(self.init, signal.SIGKILL)
        self.keeper.communicate()
