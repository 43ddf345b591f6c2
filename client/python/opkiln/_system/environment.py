"""The Python environment that a command acts on, which need not be the one that opkiln is in.

Another interpreter describes itself by running this file, so the top imports nothing of opkiln.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What `uv tool install` and pipx leave in the environment that they make for one command.
_TOOL_MARKS = ("uv-receipt.toml", "pipx_metadata.json")


def _describe() -> dict[str, Any]:
    import importlib.util
    import site
    import sysconfig

    has_script_folder = not sys.flags.isolated and not getattr(sys.flags, "safe_path", False)
    paths = [os.path.abspath(path) for path in sys.path[has_script_folder:]]
    torch = importlib.util.find_spec("torch")  # An editable one may be in none of those folders.
    beside = os.path.dirname(os.path.dirname(torch.origin)) if torch and torch.origin else None
    paths += [beside] if beside and beside != os.path.abspath(sys.path[0]) else []
    return {
        "python": sys.executable,
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "version": ".".join(map(str, sys.version_info[:3])),
        "abi": sysconfig.get_config_var("SOABI"),
        "paths": list(dict.fromkeys(paths)),
        "scheme": {
            **sysconfig.get_paths(),
            "include": sysconfig.get_path("include", "posix_prefix"),
        },
        "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else None,
    }


class Environment:
    python: str
    prefix: str
    base_prefix: str
    version: str
    abi: str  # "cpython-311-x86_64-linux-gnu"
    paths: list[str]  # Where it imports from, without the current folder.
    scheme: dict[str, str]  # Where it installs to.
    user_site: str | None

    def __init__(self, python: str | None = None) -> None:
        """`python` is an interpreter or an environment's folder. None stands for this process's."""
        is_own = python is None or os.path.abspath(python) == sys.executable
        vars(self).update(_describe() if is_own else _ask(str(python)))

    @property
    def sites(self) -> list[str]:
        """The folders that installers put packages in."""
        folders = [self.scheme["purelib"], self.scheme["platlib"], self.user_site]
        return list(dict.fromkeys(filter(None, folders)))


def _ask(python: str) -> dict[str, Any]:
    import json
    import shutil
    import subprocess

    from opkiln._system.messages import UserError

    program = shutil.which(os.path.join(python, "bin/python") if os.path.isdir(python) else python)
    if program is None:
        raise UserError(f"there is no Python at {python}. Name an interpreter or a venv's folder.")
    asked = subprocess.run([program, __file__], capture_output=True, text=True, errors="replace")
    if asked.returncode != 0:
        raise UserError(f"{program} does not work, or is older than Python 3.8:\n{asked.stderr}")
    return dict(json.loads(asked.stdout.splitlines()[-1]))


def active_python() -> str | None:
    """The interpreter that the user means, or None for this process's.

    An opkiln that is installed beside a torch is that torch's, whichever environment is active.
    """
    is_tool = any(os.path.exists(os.path.join(sys.prefix, mark)) for mark in _TOOL_MARKS)
    if not is_tool and any(os.path.isfile(f"{path}/torch/version.py") for path in sys.path[1:]):
        return None
    prefixes = [os.environ.get("VIRTUAL_ENV")]
    if is_tool:
        is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
        conda = os.environ.get("CONDA_PREFIX")
        prefixes += [".venv", conda] if is_base else [conda, ".venv"]
    for prefix in filter(None, prefixes):
        if os.path.exists(python := os.path.abspath(f"{prefix}/bin/python")):
            return None if os.path.samefile(prefix, sys.prefix) else python
    return "python3" if is_tool else None


if __name__ == "__main__":
    print("\n" + __import__("json").dumps(_describe()))
