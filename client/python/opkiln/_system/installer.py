"""An environment's own pip or uv, so that its indexes, proxies and credentials hold."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple

from opkiln._system.environment import Environment
from opkiln._system.messages import UserError

# Set for each program that an install starts. They get no stand-ins, and their pip stays pip.
INSIDE_INSTALL = "_OPKILN_INSTALLING"
# A JSON list of the options with which an install's own indexes also serve a toolkit's wheels.
SOURCE_OPTIONS = "_OPKILN_SOURCE_OPTIONS"


class Installer(NamedTuple):
    python: str
    uv: str | None  # None stands for pip.

    def command(self) -> list[str]:
        if self.uv:
            return [self.uv, "pip", "install", "--python", self.python]
        return [self.python, "-m", "pip", "install"]

    def command_for_folder(self, folder: str) -> list[str]:
        """Installs tools into a folder of their own, and leaves the environment alone."""
        for_pip = ["--no-user", "--no-compile", "--no-warn-conflicts"]
        return [*self.command(), *([] if self.uv else for_pip), "--target", folder]


def find_installer(environment: Environment) -> Installer:
    if any(os.path.isfile(f"{path}/pip/__main__.py") for path in environment.paths):
        return Installer(environment.python, None)
    # `uv run` sets UV.
    places = os.pathsep.join([os.path.dirname(environment.python), *os.get_exec_path()])
    if uv := os.environ.get("UV") or shutil.which("uv", path=places):
        return Installer(environment.python, uv)
    raise UserError(
        f"{environment.python} has no pip, and uv is not on PATH. Install either, as with"
        " `python -m ensurepip`."
    )
