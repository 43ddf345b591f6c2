"""A node whose CUDA toolkits and compilers are under the test's control."""

import sys
from pathlib import Path

from support.node import Node

STEERING = ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "UV"]
STEERING += ["CC", "CXX", "NVCC_CCBIN", "CUDAHOSTCXX", "MAMBA_EXE", "CONDA_EXE"]


class User(Node):
    """With `hidden`, a program sees no toolkit of the system, and with `offline` no network."""

    def __init__(self, folder, data=None):
        data = Path(data or folder / "data")
        super().__init__(folder, XDG_DATA_HOME=str(data), **dict.fromkeys(STEERING))
        self.toolkits = data / "opkiln/toolkits/v1"

    def start(self, *command, hidden=False, offline=False, **options):
        if offline:
            command = ["bwrap", "--unshare-net", "--dev-bind", "/", "/", *command]
        if hidden:
            words = ["bwrap", "--die-with-parent", "--unshare-pid", "--dev-bind", "/", "/"]
            for folder in ["/usr/local", *Path("/opt").glob("cuda*")]:
                words += ["--tmpfs", folder]
            command = [*words, "--proc", "/proc", *command]
        return super().start(*command, **options)

    def script(self, name, text):
        path = self.write(name, f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def pretend_torch(self, cuda):
        """Later programs find a torch for that CUDA, which must not be imported."""
        self.write("site/torch/__init__.py", "raise SystemExit('torch was imported')")
        self.write("site/torch/version.py", f"__version__ = '2.1.0'\ncuda = {cuda!r}\n")
        self.env["PYTHONPATH"] = str(self.folder / "site")
        return self.folder / "site"

    def python_without_pip(self):
        """It has no torch either."""
        self.run(sys.executable, "-m", "venv", "--without-pip", "venv")
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        (site / "opkiln.pth").write_text(str(Path(__file__).parents[2] / "build/site"))
        return self.folder / "venv/bin/python"
