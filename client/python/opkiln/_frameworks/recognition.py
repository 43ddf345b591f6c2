"""Tells a framework's own C++ sources from those that a fork has edited.

packaging/known_sources.py writes the digests of the former to known_sources.txt.
"""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any, Callable, Iterable

TABLE = Path(__file__).with_name("known_sources.txt")
# How the names begin of the files that each stand-in's original is compiled from.
SOURCES = {
    "colossalai.cpu_adam": ("cpu_adam",),
    "colossalai.fused_optim": ("colossal_C_frontend", "multi_tensor_", "optimizer."),
    "colossalai.layer_norm": ("layer_norm",),
    "deepspeed.cpu_adagrad": ("cpu_adagrad", "custom_cuda_kernel"),
    "deepspeed.cpu_adam": ("cpu_adam", "custom_cuda_kernel"),
    "deepspeed.cpu_lion": ("cpu_lion", "custom_cuda_kernel"),
    "deepspeed.fused_adam": ("fused_adam", "multi_tensor_adam", "cpu_adam_impl"),
    "deepspeed.fused_lamb": ("fused_lamb",),
    "deepspeed.fused_lion": ("fused_lion", "multi_tensor_lion", "cpu_lion_impl"),
    "deepspeed.utils": ("flatten_unflatten", "py_ds_utils", "tensor_cast"),
    "softmax.causal": ("scaled_upper_triang_masked_softmax",),
    "softmax.masked": ("scaled_masked_softmax",),
    "softmax.plain": ("scaled_softmax",),
    "weight_gradient": ("fused_weight_gradient_dense",),
}
_IMPORT_SYSTEM = ("frozen_importlib", "importlib", "opkiln")
_COMMENT_OR_STRING = re.compile(rb'//(?:\\\n|.)*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\\n])*")')
_INCLUDED_NAME = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">\n]+)')


def digest(text: bytes) -> str:
    """Comments and layout do not count, as many forks change only those."""
    code = _COMMENT_OR_STRING.sub(rb"\1", text)
    return hashlib.sha256(b"".join(code.split())).hexdigest()[:16]


def sources_among(files: Iterable[str], stand_in: str) -> list[str]:
    beginnings = SOURCES.get(stand_in, ())
    named = (file for file in files if os.path.basename(file).startswith(beginnings))
    return [file for file in named if file.endswith((".cpp", ".cu"))]


def with_headers(
    sources: Iterable[str], files: Iterable[str], read: Callable[[str], bytes]
) -> dict[str, bytes]:
    """The texts of the sources, and of each of `files` that has the name of an included header."""
    by_name: dict[bytes, list[str]] = {}
    for file in files:
        by_name.setdefault(os.fsencode(os.path.basename(file)), []).append(file)
    texts: dict[str, bytes] = {}
    unread = list(sources)
    while unread:
        if (path := unread.pop()) not in texts:
            texts[path] = read(path)
            for name in _INCLUDED_NAME.findall(texts[path]):
                unread += by_name.pop(name, ())
    return texts


def files_under(folder: str) -> list[str]:
    walk = os.walk(folder, followlinks=True)
    return [os.path.join(parent, name) for parent, _, names in walk for name in names]


def files_in(folders: Iterable[str]) -> list[str]:
    return [file for it in folders for file in glob.glob(os.path.join(glob.escape(it), "*.*"))]


def files_near_importer() -> list[str]:
    """In the folders where Megatron's forks keep their kernels, from the module that imports."""
    frame: Any = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).lstrip("_").startswith(_IMPORT_SYSTEM):
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    places = ("", "csrc", "fused_kernels", "../fused_kernels") if file else ()
    return files_in(os.path.join(os.path.dirname(file), place) for place in places)


@functools.lru_cache(maxsize=None)
def known_digests(stand_in: str) -> set[str]:
    rows = (line.split() for line in TABLE.read_text().splitlines())
    return {known for name, *digests in rows if name == stand_in for known in digests}


def find_unknown(stand_in: str, sources: Iterable[str], files: Iterable[str]) -> str | None:
    """A source or header that upstream never had for this op."""
    try:
        texts = with_headers(sources, files, lambda path: Path(path).read_bytes())
    except OSError as error:
        return str(error.filename)
    known = known_digests(stand_in)
    return next((path for path, text in texts.items() if digest(text) not in known), None)


# For each stand-in that a framework's package must not get, the file that says so.
_unknown_files: dict[str, str] = {}


def is_edited(stand_in: str, sources: Iterable[str], files: Iterable[str]) -> bool:
    """For an op of an installed framework. Says so once, since its build may now fail."""
    if stand_in not in _unknown_files and (file := find_unknown(stand_in, sources, files)):
        _unknown_files[stand_in] = file
        warnings.warn(
            f"opkiln does not recognise {file}, so it leaves that op to the framework. If the file"
            " is from an upstream release, a newer opkiln may supply the op.",
            stacklevel=1,
        )
    return stand_in in _unknown_files
