"""torch.utils.cpp_extension's load and load_inline, with the daemon in place of ninja."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import threading
from types import ModuleType
from typing import Any, Callable

import torch

from opkiln import Error, _native
from opkiln._jit.cpp_extension.build_folder import by_usual_name, place
from opkiln._jit.cpp_extension.flags import MODULE, TorchBuilder, UnsupportedBuildError
from opkiln._jit.cpp_extension.spec import build_directory, describe

# A later torch's further arguments are left to it, unless they keep their defaults.
_UNDERSTOOD = {
    *("name", "sources", "cpp_sources", "cuda_sources", "sycl_sources", "functions"),
    *("extra_cflags", "extra_cuda_cflags", "extra_sycl_cflags", "extra_ldflags"),
    *("extra_include_paths", "build_directory", "verbose", "with_cuda", "with_sycl"),
    *("is_python_module", "is_standalone", "with_pytorch_error_handling", "keep_intermediates"),
    *("use_pch", "no_implicit_headers", "gil_not_used"),
}
_OPS_UNDER_ITS_NAME = rb"TORCH_LIBRARY\w*\(\s*TORCH_EXTENSION_NAME\b"

_originals: dict[str, Callable[..., Any]] = {}
_loading = threading.RLock()
_loaded: dict[str, dict[str, Any]] = {}  # By name, then by digest.


def load(*args: Any, **kwargs: Any) -> Any:
    """Build a torch extension from source files, unless a cache has it, and load it.

    Takes and returns what `torch.utils.cpp_extension.load` does in the installed torch.
    """
    return _serve("load", args, kwargs)


def load_inline(*args: Any, **kwargs: Any) -> Any:
    """Build a torch extension from strings, unless a cache has it, and load it.

    Takes and returns what `torch.utils.cpp_extension.load_inline` does in the installed torch.
    """
    return _serve("load_inline", args, kwargs)


class _TorchSignature:
    """Where inspect and help() end up by way of __wrapped__, so that nothing is asked at import."""

    def __init__(self, function: str) -> None:
        self._function = function

    @property
    def __signature__(self) -> inspect.Signature:
        return TorchBuilder().signature(self._function)


for _function in (load, load_inline):
    vars(_function)["__wrapped__"] = _TorchSignature(_function.__name__)


def patch_loaders(module: ModuleType) -> None:
    """Make the loaders of `module`, which is torch.utils.cpp_extension, ours."""
    for name in ("load", "load_inline"):
        if name not in _originals:
            original = _originals[name] = getattr(module, name)
            setattr(module, name, functools.wraps(original)(_server_of(name)))
    if "_jit_compile" not in _originals:
        original = _originals["_jit_compile"] = module._jit_compile
        vars(module)["_jit_compile"] = functools.wraps(original)(lambda *a, **k: _jit_compile(a, k))


def _jit_compile(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Libraries call this private function, and go by the errors that it raises."""
    original = _originals["_jit_compile"]
    try:
        arguments = _bind(inspect.signature(original), args, kwargs)
        builder = TorchBuilder()
        return _obtain(arguments, describe(arguments, builder), builder)
    except Error as error:
        # torch would only fail again. Where opkiln compiled nothing, torch may well succeed.
        if str(error).startswith(("cannot compile ", "cannot link ")):
            raise Error(f"Error building extension '{arguments['name']}': {error}") from None
    except (TypeError, UnsupportedBuildError):
        pass
    return original(*args, **kwargs)


def _server_of(function: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _serve(function, args, kwargs)


def _serve(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    builder = TorchBuilder()
    try:
        arguments = _bind(builder.signature(function), args, kwargs)
        fields = describe(arguments, builder)
    except UnsupportedBuildError:
        pass
    else:
        return _obtain(arguments, fields, builder)
    original = _originals.get(function) or getattr(importlib.import_module(MODULE), function)
    return original(*args, **kwargs)


def _bind(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        if name not in _UNDERSTOOD and value is not signature.parameters[name].default:
            raise UnsupportedBuildError
    bound.apply_defaults()
    if bound.arguments["is_python_module"] and bound.arguments.get("is_standalone"):
        raise ValueError("a standalone program is no module: pass is_python_module=False too")
    return dict(bound.arguments)


def _obtain(arguments: dict[str, Any], fields: dict[str, Any], builder: TorchBuilder) -> Any:
    refused: list[bytes] = []
    in_memory = False
    fault = ""
    while True:
        try:
            served = _native.extension(fields, refused, in_memory, bool(arguments["verbose"]))
        except Error as error:
            if not fault:
                raise
            raise Error(f"cannot load {arguments['name']}: {fault}.\n{error}") from None
        path, digest, is_foreign = served
        try:
            return _deliver(arguments, fields, builder, path, digest)
        except (OSError, ImportError) as error:
            # The store's file may have been evicted, or be on a noexec disk.
            if not in_memory and not os.access(path, os.X_OK):
                in_memory = True
            elif is_foreign and _may_load_another(error, fields):
                refused.append(digest.lstrip("v").encode())
                fault = fault or str(error)
            else:
                raise


def _may_load_another(error: Exception, fields: dict[str, Any]) -> bool:
    """A module that failed as it started stays loaded, and torch aborts at its ops' second copy."""
    has_started = isinstance(error, ImportError) and error.path is None
    if has_started and _has_source_with(rb"TORCH_LIBRARY", fields):
        return False
    return getattr(error, "errno", None) is None


def _deliver(
    arguments: dict[str, Any],
    fields: dict[str, Any],
    builder: TorchBuilder,
    path: bytes,
    digest: str,
) -> Any:
    name = arguments["name"]
    if arguments.get("is_standalone"):
        return by_usual_name(
            place(path, digest, build_directory(arguments), name, ""), digest, name
        )
    with _loading:
        versions = _loaded.setdefault(name, {})
        identity = f"{digest} {bool(arguments['is_python_module'])}"
        is_new = identity not in versions
        if is_new and versions and _has_source_with(_OPS_UNDER_ITS_NAME, fields):
            # torch would abort at a second library of one name, and so it renames the extension.
            renamed = {**arguments, "name": f"{name}_v{len(versions)}"}
            versions[identity] = _obtain(renamed, describe(renamed, builder), builder)
        elif is_new:
            versions[identity] = _open(arguments, path, digest, len(versions))
        # Libraries import it by name afterwards. A module of that name that is not ours stays.
        if arguments["is_python_module"] and sys.modules.get(name) in (None, *versions.values()):
            sys.modules[name] = versions[identity]
        return versions[identity]


def _has_source_with(pattern: bytes, fields: dict[str, Any]) -> bool:
    inline = fields["texts"]
    texts = (inline[path] if path in inline else _read(path) for path in fields["sources"])
    return any(re.search(pattern, text) for text in texts)


def _open(arguments: dict[str, Any], path: bytes, digest: str, version: int) -> Any:
    name, directory = arguments["name"], build_directory(arguments)
    if not arguments["is_python_module"]:
        library = by_usual_name(place(path, digest, directory, name, ".so"), digest, f"{name}.so")
        torch.ops.load_library(library)
        return library
    # pybind11 hands out its earlier module for a name that it has seen.
    unique = f"opkiln_v{version}.{name}" if version else name
    with contextlib.suppress(OSError):
        own = place(path, digest, directory, name, ".so")
        try:
            return _import(unique, own)
        except ImportError:
            # The disk may be noexec, and some libraries have every rank delete the folder.
            if os.access(own, os.X_OK):
                raise
    return _import(unique, os.fsdecode(path))


def _import(name: str, path: str) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
    spec.has_location = True
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _read(path: str | bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()
