"""What the tests' Slurm and Ray clusters share, and a user of either."""

import os
import secrets

from support.node import Node, wait_until

NODES = ("n0", "n1", "n2")
CORES = 4  # That each node claims to have.
ON_A_NODE = 'test "$(cat "$(dirname "$0")/name")" != here &&'


class IsolatedCluster:
    """It has network and process namespaces of its own. A node sees nothing in the folder `hidden`,
    and sees `own-NODE` as `own`. Keyword arguments in capitals are variables for a job."""

    def __init__(self, login, script):
        """The script makes the file `booted` once it has started everything."""
        self.login, self.folder = login, login.folder
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc", *as_root]
        boot = login.write("boot", "exec >boot.log 2>&1\n" + script)
        self._process = login.start("unshare", *namespaces, "sh", "-e", boot)
        try:
            wait_until(self._is_up, seconds=240, pause=0.3)
        except BaseException:
            self.stop()
            raise

    def _is_up(self):
        log = self.folder / "boot.log"
        assert self._process.poll() is None, log.read_text() if log.exists() else "no namespaces"
        return (self.folder / "booted").exists()

    @property
    def enter(self):
        """The start of a command that can reach the cluster, and nothing else."""
        as_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._process.pid}", "--net", *as_user]

    def run(self, *command, **options):
        return self.login.run(*self.enter, *command, **options)

    def stop(self):
        self._process.kill()
        self._process.communicate()


# Notes where it runs, and then runs a script. No variable of ours would reach a node.
COMPILER = """\
#!/bin/sh
case " $* " in *" -c "*)
  echo "$(cat "$(dirname "$0")/name") $*" >> "$(dirname "$0")/../compiles"
  . "$(dirname "$0")/../before-compile"
esac
exec g++ "$@"
"""


class Submitter(Node):
    """A user of the cluster whose files no node can see, and whose $CXX tells where it ran."""

    def __init__(self, cluster):
        super().__init__(
            cluster.folder / "hidden" / secrets.token_hex(4),
            CXX=cluster.folder / "own/c++",
            **cluster.user_settings,
        )
        self.cluster = cluster
        self.reset()

    def reset(self):
        """No node is known to be unfit for the new compiler."""
        login, compiler = self.cluster.login, f"{COMPILER}# {secrets.token_hex(4)}\n"
        login.write("compiles", "")
        for place in ("here", *NODES):
            folder = "own" if place == "here" else f"own-{place}"
            login.write(f"{folder}/c++", compiler).chmod(0o755)
            login.write(f"{folder}/name", place)

    def start(self, *command, **options):
        """With BEFORE_COMPILE, each compile runs that shell code first."""
        self.cluster.login.write("before-compile", options.pop("BEFORE_COMPILE", ""))
        return super().start(*self.cluster.enter, *command, **options)

    def places(self):
        """Of each compile so far."""
        return [line.split()[0] for line in (self.cluster.folder / "compiles").open()]
