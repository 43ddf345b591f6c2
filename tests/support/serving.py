"""Nodes that run the JITs of inference servers, each from an environment at another path."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

from support import toolchains
from support.jit_jobs import SCRIPTS, finish, private_folders
from support.node import COMMAND
from support.user import User

# With what they need beside the tests' own environment.
PACKAGES = """
    flashinfer-python==0.7.6.post1 tilelang==0.1.16 flash-attn-4==4.0.0b43 quack-kernels==0.6.5
    apache-tvm-ffi==0.1.12 nvidia-cutlass-dsl==4.9.1 nvidia-cutlass-dsl-libs-base==4.9.1
    nvidia-cutlass-dsl-libs-core==4.9.1 nvidia-cutlass-dsl-libs-cu13==4.9.1 cloudpickle einops
    nvidia-ml-py portalocker psutil tabulate z3-solver==4.15.4.0
"""


def jit_packages():
    return toolchains.packages("jits", "--no-deps", "--python", sys.executable, *PACKAGES.split())


class Server(User):
    """Unless it `has_toolchain`, it has no compiler, no toolkit and no header of the system's."""

    def __init__(self, folder, has_toolchain=True, **variables):
        super().__init__(folder)
        self.site = self.folder / "lib/site-packages"
        self.site.mkdir(parents=True)
        tools = self.folder / "bin"
        tools.mkdir()
        for name in ("ninja", "bwrap", "sh", "bash", "which"):
            found = shutil.which(name, path=f"{Path(sys.executable).parent}:/usr/bin")
            (tools / name).symlink_to(found)
        self.script("bin/python", f'exec {sys.executable} "$@"')
        (tools / "opkiln").symlink_to(COMMAND)
        self._mounts = ["--bind", jit_packages(), self.site]
        if has_toolchain:
            self.env["PATH"] = f"{tools}:{toolchains.nvcc().parent}:/usr/bin:/bin"
        else:
            self.env["PATH"] = str(tools)
            hidden = ["/usr/local", "/usr/include", "/usr/lib/gcc", sysconfig.get_path("include")]
            self._mounts += [word for it in hidden for word in ("--tmpfs", it)]
        self.env.update(private_folders(self.folder), HOME=self.folder, **variables)
        self.env["PYTHONWARNINGS"] = "ignore::DeprecationWarning"
        self.env["PYTHONPATH"] = f"{self.site}:{self.site}/nvidia_cutlass_dsl/dsl_packages"
        # The daemon ends with the namespace, so it is first made to write down its counts.
        self._words = ["bwrap", "--die-with-parent", "--unshare-pid", "--dev-bind", "/", "/"]
        self._words += [*self._mounts, "--proc", "/proc", "sh", "-c"]
        self._words += ['"$@"; status=$?; opkiln daemon stop >/dev/null 2>&1; exit $status', "-"]

    def start(self, *command, **options):
        return super().start(*self._words, *command, **options)

    def serve(self, *parts, hooks=True, **options):
        front = [COMMAND, "run", "--"] * hooks
        return finish(self.start(*front, sys.executable, SCRIPTS / "serving.py", *parts, **options))

    def jit_counts(self):
        """Each JIT's hits and compiles."""
        jits = json.loads(self.opkiln("stats", "--json").stdout)["jits"]
        return {name: (each["hits"], each["compiles"]) for name, each in jits.items()}
