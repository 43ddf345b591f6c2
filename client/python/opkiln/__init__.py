"""Compiles, caches and serves fused CPU and CUDA ops for whatever machine asks."""

from __future__ import annotations

import os as _os

from . import _native
from ._handles import Op as _Op
from ._native import Error

# Importing typing, types or inspect would take longer than a warm load.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Mapping
del TYPE_CHECKING

__all__ = ["Error", "load_op"]
__version__ = _native.VERSION


def _encode(value: Any, what: str) -> bytes:
    try:
        encoded = _os.fsencode(value)
    except TypeError:
        raise TypeError(f"{what} must be a string or a path, not {type(value).__name__}") from None
    if b"\0" in encoded:
        raise ValueError(f"{what} must not contain a null character")
    return encoded


def _encode_each(values: Iterable[Any] | None, what: str) -> list[bytes]:
    if isinstance(values, (str, bytes)) or not hasattr(values or (), "__iter__"):
        example = values.split() if what == "flags" and isinstance(values, str) else [values]
        raise TypeError(f"{what} must be a list, such as {example}")
    return [_encode(value, f"each of {what}") for value in values or ()]


def _encode_defines(defines: Mapping[str, Any] | None) -> dict[bytes, bytes]:
    if not hasattr(defines or {}, "items"):
        raise TypeError(f"defines must be a dict, such as {{'N': 4}}, not {type(defines).__name__}")
    encoded = {}
    for name, value in (defines or {}).items():
        if value is None or isinstance(value, bool):
            value = "0" if value is False else "1"
        elif hasattr(value, "__float__"):
            value = str(value)
        encoded[_encode(name, "a define's name")] = _encode(value, f"define {name}, if no number,")
    return encoded


def load_op(
    op: str | _os.PathLike[str],
    *,
    source: str | None = None,
    defines: Mapping[str, Any] | None = None,
    include_dirs: Iterable[str | _os.PathLike[str]] | None = None,
    flags: Iterable[str] | None = None,
) -> _Op:
    """Return an op whose functions and kernels are attributes, compiling it if no cache has it.

    `op` is a built-in's name, or the path of a .cpp file, a .cu file or a folder with op.toml.
    With `source`, it is the file name that this text gets. `defines`, `include_dirs` and `flags`
    go to the compiler. Raises `Error` if the op cannot be built or loaded.
    """
    if source is not None and not isinstance(source, str):
        raise TypeError(f"source must be a string, not {type(source).__name__}")
    path = _encode(op, "op")
    # pathlib drops a leading "./", which is what tells a folder from a built-in.
    if source is None and isinstance(op, _os.PathLike) and b"/" not in path:
        path = b"./" + path
    return _Op(
        path,
        None if source is None else source.encode(errors="surrogateescape"),
        _encode_defines(defines),
        _encode_each(include_dirs, "include_dirs"),
        _encode_each(flags, "flags"),
    )
