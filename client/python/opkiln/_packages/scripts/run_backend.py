"""Calls one hook of a project's real build backend, and reports what the project's code read.

It takes a JSON file with the call, and writes the report over it.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import signal
import site
import sys
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ACCESSORS = ("get", "getenv", "__contains__", "setdefault", "pop", "expandvars")
_variables: set[str] = set()
_files: set[str] = set()


def _is_build_code(file: str) -> bool:
    """torch reads many variables as it is imported, but only its builder's reach a wheel."""
    if "/torch/" in file and "/site-packages/" in file:
        return file.endswith("cpp_extension.py")
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not is_standard and not file.startswith("<frozen")


def _trace_variables() -> None:
    kind: Any = type(os.environ)
    read, list_names = kind.__getitem__, kind.keys
    copying: set[tuple[Any, int]] = set()

    def keys(self: Any) -> Any:
        """dict(os.environ) calls this, and then reads every name from the same instruction."""
        copying.add((sys._getframe(1).f_code, sys._getframe(1).f_lasti))
        return list_names(self)

    def __getitem__(self: Any, name: Any) -> Any:
        frame: Any = sys._getframe(1)
        # A copy of the whole environment says nothing about any one name.
        is_copy = (frame.f_code, frame.f_lasti) in copying
        while frame.f_code.co_name in _ACCESSORS and not _is_build_code(frame.f_code.co_filename):
            frame = frame.f_back
        if not is_copy and _is_build_code(frame.f_code.co_filename):
            _variables.add(os.fsdecode(name))
        return read(self, name)

    kind.__getitem__, kind.keys = __getitem__, keys


def _note_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str) and not arguments[2] & os.O_ACCMODE:
        _files.add(os.path.abspath(arguments[0]))


def _main() -> None:
    # The compilers that the build has started must end with it.
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    report = sys.argv[1]
    with open(report) as file:
        call = json.load(file)
    sys.path[:] = [*call["backend_path"], *(path for path in sys.path if path not in call["hide"])]
    for folder in call["site_folders"]:
        site.addsitedir(folder)
    _trace_variables()
    sys.addaudithook(_note_file)
    module, _, attributes = call["backend"].partition(":")
    path = filter(None, attributes.split("."))
    backend = functools.reduce(getattr, path, importlib.import_module(module))
    hook = getattr(backend, call["hook"], None)
    sys.argv[1:] = []
    result = {
        "has_hook": hook is not None,
        "value": hook and hook(*call["arguments"]),
        "variables": sorted(_variables),
        "files": sorted(_files),
        "imported_torch": "torch" in sys.modules,
    }
    with open(report, "w") as file:
        json.dump(result, file)


_main()
