"""Calls one hook of a project's real build backend, and reports what the project's code read.

It takes a JSON file with the call, and writes the report over it.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import re
import runpy
import signal
import site
import sys
import sysconfig
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ACCESSORS = ("get", "getenv", "__contains__", "setdefault", "pop", "expandvars")
_variables: dict[tuple[Any, int], set[str]] = {}  # By the instruction that read them.
_files: set[str] = set()


def _is_build_code(file: str) -> bool:
    """torch reads many variables as it is imported, but only its builder's reach a wheel."""
    if "/torch/" in file and "/site-packages/" in file:
        return file.endswith("cpp_extension.py")
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not is_standard and not file.startswith("<frozen")


def _trace_variables() -> None:
    kind: Any = type(os.environ)
    read = kind.__getitem__

    def __getitem__(self: Any, name: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name in _ACCESSORS and not _is_build_code(frame.f_code.co_filename):
            frame = frame.f_back
        if _is_build_code(frame.f_code.co_filename):
            _variables.setdefault((frame.f_code, frame.f_lasti), set()).add(os.fsdecode(name))
        return read(self, name)

    kind.__getitem__ = __getitem__


def _variables_read() -> set[str]:
    """An instruction that has read even one of ours was copying them all."""
    asked = (names for names in _variables.values() if "_OPKILN_JOURNAL" not in names)
    return {name for names in asked for name in names}


def _note_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str) and not arguments[2] & os.O_ACCMODE:
        _files.add(os.path.abspath(arguments[0]))


def _drop_pythons_debug_flag() -> None:
    """It takes a quarter of a binding's compile. A -g of the package's or in CFLAGS stays."""
    variables = sysconfig.get_config_vars()
    for name in ("CFLAGS", "OPT"):
        variables[name] = re.sub(r"(?<!\S)-g(?!\S)", "", variables.get(name) or "")


def _report_extensions_sources() -> None:
    """Tells the install of all of them, before setuptools compiles the first."""
    command = importlib.import_module("distutils.command.build_ext").build_ext
    build, journal = command.build_extensions, os.environ["_OPKILN_JOURNAL"]

    def build_extensions(self: Any) -> Any:
        # An extension may also be a tuple, which setuptools has yet to convert.
        listed = (it for each in self.extensions for it in getattr(each, "sources", ()))
        event = {"planned": [os.path.abspath(source) for source in listed]}
        with open(journal, "ab", buffering=0) as file:
            file.write(f"{json.dumps(event)}\n".encode())
        return build(self)

    command.build_extensions = build_extensions


def _main() -> None:
    # The compilers that the build has started must end with it.
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    report = sys.argv[1]
    with open(report) as file:
        call = json.load(file)
    held_links = runpy.run_path(os.path.join(os.path.dirname(__file__), "held_links.py"))
    sys.path[:] = [*call["backend_path"], *(path for path in sys.path if path not in call["hide"])]
    for folder in call["site_folders"]:
        site.addsitedir(folder)
    _drop_pythons_debug_flag()
    _trace_variables()
    sys.addaudithook(_note_file)
    module, _, attributes = call["backend"].partition(":")
    path = filter(None, attributes.split("."))
    backend = functools.reduce(getattr, path, importlib.import_module(module))
    hook = getattr(backend, call["hook"], None)
    if os.environ.get("_OPKILN_HOLDS_LINKS") and "setuptools" in sys.modules:
        held_links["hold_links"]()
    if call["hook"].startswith("build_") and "setuptools" in sys.modules:
        _report_extensions_sources()
    sys.argv[1:] = []
    result = {
        "has_hook": hook is not None,
        "value": hook and hook(*call["arguments"]),
        "variables": sorted(_variables_read()),
        "files": sorted(_files),
        "imported_torch": "torch" in sys.modules,
    }
    with open(report, "w") as file:
        json.dump(result, file)


_main()
