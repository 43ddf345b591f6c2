"""Takes the place of a build backend in the processes that pip and uv start for one.

Each of its hooks is then answered by the opkiln command that runs the installer.
"""

from __future__ import annotations

import json
import os
import re
import socket
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def ask(**question: Any) -> Any:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + os.environ["_OPKILN_INSTALL_SOCKET"])
        connection.sendall(json.dumps(question).encode())
        connection.shutdown(socket.SHUT_WR)
        answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    if not answer:
        os._exit(1)  # The command has ended, and has said why.
    return json.loads(answer)


def _hook(event: str, is_editable: bool) -> Any:
    def hook(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(["folder", "config_settings"], arguments), **keywords)
        return ask(
            event=event,
            project=os.getcwd(),
            is_editable=is_editable,
            folder=given.get("folder") or given.get("wheel_directory"),
            settings=given.get("config_settings") or {},
            variables=dict(os.environ),
            python=sys.executable,
        )

    return hook


def _backend_name() -> str | None:
    if sys.argv[0].endswith("_in_process.py"):  # pip's, which has renamed the variable.
        names = ("_PYPROJECT_HOOKS_BUILD_BACKEND", "PEP517_BUILD_BACKEND")
        return next(filter(None, map(os.environ.get, names)), None)
    with open("/proc/self/cmdline", errors="replace") as command:  # uv's script is an argument.
        found = re.search(r"^(?:from (\S+) )?import (\S+) as backend$", command.read(), re.M)
    return found and ":".join(filter(None, found.groups()))


def _replace_backend(name: str) -> None:
    backend: Any = type(sys)("backend")
    for kind in ("wheel", "editable"):
        setattr(backend, f"get_requires_for_build_{kind}", lambda *_, **__: [])
        setattr(backend, f"prepare_metadata_for_build_{kind}", _hook("metadata", kind != "wheel"))
        setattr(backend, f"build_{kind}", _hook("build", kind != "wheel"))
    # An older pip checks that a backend which the project brings is in the project's folder.
    backend.__file__ = os.environ.get("PEP517_BACKEND_PATH", "").split(":")[0] + "/backend.py"
    parts = name.partition(":")[0].split(".")
    sys.modules.update({".".join(parts[: end + 1]): backend for end in range(len(parts))})
    for part in re.split("[.:]", name):
        setattr(backend, part, backend)


if __name__ == "sitecustomize" and (_name := _backend_name()):
    _replace_backend(_name)
