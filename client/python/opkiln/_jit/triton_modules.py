"""The small C modules with which Triton talks to the driver, so that a node needs no C compiler."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import platform
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any, Iterable

from opkiln._jit.store import JitRecord, trace

_PARAMETERS = {"name", "src", "srcdir", "library_dirs", "include_dirs", "libraries"}
_LATER_PARAMETERS = {"ccflags", "language"}
_DRIVER = re.compile(r"(lib)?cuda(\.so\.1)?")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*(["<]?)([^">\n]*)', re.MULTILINE)
_SYSTEM_HEADER = re.compile(rb"(sys/)?\w+(\.h)?")
# These have Triton use another compiler, or other headers.
_OVERRIDES = ("TRITON_CUDACRT_PATH", "TRITON_CUDART_PATH", "CPATH", "C_INCLUDE_PATH")


def _digests(source: Path, folders: Iterable[str]) -> dict[str, str]:
    """Of the source and each header in those folders that it may read. LookupError if in doubt."""
    digests: dict[str, str] = {}
    pending, searched = [("source", source)], [Path(each) for each in folders]
    while pending:
        name, path = pending.pop()
        text = path.read_bytes()
        digests[name] = hashlib.sha256(text).hexdigest()
        for mark, header in _INCLUDE.findall(text):
            places = [path.parent] * (mark == b'"') + searched
            found = next(filter(Path.is_file, (it / os.fsdecode(header) for it in places)), None)
            if found is None and not (mark and _SYSTEM_HEADER.fullmatch(header)):
                raise LookupError(f"it includes {os.fsdecode(header)}")
            if found and (name := f"header {os.fsdecode(header)}") not in digests:
                pending.append((name, found))
    return digests


def _key(given: dict[str, Any]) -> dict[str, str]:
    build = getattr(sys.modules.get("triton.knobs"), "build", None)
    if getattr(build, "impl", None) or any(os.environ.get(name) for name in _OVERRIDES):
        raise LookupError("its build is customised")
    if given.get("ccflags") or not all(map(_DRIVER.fullmatch, given["libraries"])):
        raise LookupError("it has flags or libraries of its own")
    return {
        **_digests(Path(given["src"]), filter(None, given["include_dirs"])),
        "module": given["name"],
        "language": given.get("language", "c"),
        "libraries": " ".join(given["libraries"]),
        "Python": sysconfig.get_config_var("EXT_SUFFIX"),
        "glibc": platform.libc_ver()[1],
    }


def patch_build(module: Any) -> None:
    theirs = module._build
    signature = inspect.signature(theirs)
    if set(signature.parameters) - _LATER_PARAMETERS != _PARAMETERS:
        raise LookupError("its _build has other parameters")

    @functools.wraps(theirs)
    def build_once(*arguments: Any, **options: Any) -> Any:
        given = dict(signature.bind(*arguments, **options).arguments)
        try:
            key = _key(given)
        except LookupError as why:
            trace(f"Triton's module {given['name']} is not cached, since {why}")
            return theirs(*arguments, **options)
        toolchain = f"Triton {sys.modules['triton'].__version__}"
        record = JitRecord("triton module", given["name"], toolchain, [], named_key=key)
        if (files := record.find()) is not None:
            ((name, library),) = files.items()
            Path(given["srcdir"], name).write_bytes(library)
            return os.path.join(given["srcdir"], name)
        try:
            path = theirs(*arguments, **options)
            record.keep({os.path.basename(path): Path(path).read_bytes()}, platform.machine())
            return path
        finally:
            record.release_lock()

    module._build = build_once
