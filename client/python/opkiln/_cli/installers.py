"""`opkiln run -- pip install`, `uv pip install` and `uv sync`, whose source builds become ours."""

from __future__ import annotations

import os
import sys

_UV_PROJECT_ACTIONS = ("sync", "add", "remove", "lock")
# `opkiln enable` and `opkiln run` send a pip that they find installing here, with this first.
FROM_PIP = "--from-pip"


def _install(arguments: list[str], python: str, uv: str | None) -> None:
    from opkiln._cli.packages import start
    from opkiln._packages.install import install
    from opkiln._packages.request import Request
    from opkiln._system.installer import Installer

    arguments.remove("install")
    install(*start(Request(arguments), Installer(python, uv)), keeps_torch=False)


def _run_uv(uv: str, arguments: list[str]) -> None:
    import subprocess

    from opkiln._cli.context import end_on_signals
    from opkiln._packages.request import Request

    request = Request(arguments)
    words = request.values("")
    if words[:2] == ["pip", "install"]:
        finding = [uv, "python", "find", "--no-project", *request.only("--system")]
        finding += request.values("--python")[-1:]
        python = subprocess.run(finding, capture_output=True, text=True).stdout.strip()
        is_venv = os.path.exists(os.path.join(os.path.dirname(python), "../pyvenv.cfg"))
        is_meant = request.has("--system", "--python", "--target", "--prefix") or is_venv
        # Else uv says what is wrong.
        if python and (is_meant or {"CONDA_PREFIX", "UV_SYSTEM_PYTHON"} & os.environ.keys()):
            arguments.remove("pip")
            _install(arguments, python, uv)
            sys.exit()
    elif words[:1] and words[0] in _UV_PROJECT_ACTIONS:
        from opkiln._packages import uv_project

        end_on_signals()
        uv_project.run(uv, arguments, words[0])
        sys.exit()


def run(arguments: list[str]) -> None:
    if arguments[:1] == [FROM_PIP]:
        _install(arguments[1:], sys.executable, None)
        sys.exit()
    command = arguments[arguments[:1] == ["--apex"] :]
    command = command[command[:1] == ["--"] :]
    if command and os.path.basename(command[0]) == "uv" and not {"-h", "--help"} & set(command):
        import shutil

        if uv := shutil.which(command[0]):
            _run_uv(uv, command[1:])
