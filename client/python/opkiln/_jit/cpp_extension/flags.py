"""How the installed torch builds extensions, found out by running its own code.

Importing torch.utils.cpp_extension takes many times as long as a warm load, so its answers are
kept in small files for as long as it is the same file.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import inspect
import json
import os
import shlex
import sys
import sysconfig
import threading
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterator

import torch

from opkiln import Error, _native

TORCH_DIR = os.path.dirname(torch.__file__)
MODULE = "torch.utils.cpp_extension"

# These stand in torch's flags for what differs from load to load.
NAME = "opkiln-name"
USER_FLAGS = "opkiln-flags"
_CUDA_HOME = "/opkiln-cuda-home"

_CUDA_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "CC", "CUDNN_HOME", "CUDNN_PATH", "CUDA_INC_PATH")


class UnsupportedBuildError(Exception):
    """Only torch's own builder can do this."""


class TorchBuilder:
    """The signatures and flags of torch's own builder. Make one for each load."""

    def __init__(self) -> None:
        # Whoever imported the module may have changed its flags, and asking it is quick by then.
        self._folder = None if MODULE in sys.modules else os.fsdecode(_native.private_folder())

    def signature(self, function: str) -> inspect.Signature:
        return inspect.Signature(
            [
                inspect.Parameter(
                    name,
                    getattr(inspect.Parameter, kind),
                    default=default[0] if default else inspect.Parameter.empty,
                )
                for name, kind, *default in self._answer(_ask_parameters, function)
            ]
        )

    def flags(self, cuda_flags: list[str] | None, is_standalone: bool) -> dict[str, Any]:
        """ExtensionSpec's fields that come from torch. `cuda_flags` is None without CUDA."""
        if cuda_flags is None:
            return dict(self._answer(_ask_flags, None, is_standalone))
        # torch leaves out its standard and its architectures if it sees the user's.
        standard = "-std=" if any(flag.startswith("-std=") for flag in cuda_flags) else ""
        arch = "arch" if any("arch" in f and "EXTENSION_NAME" not in f for f in cuda_flags) else ""
        depends_on = [[os.environ.get(name) for name in _CUDA_VARIABLES], _gpus(needed=not arch)]
        placeholder = standard + USER_FLAGS + arch
        return dict(self._answer(_ask_flags, placeholder, is_standalone, depends_on=depends_on))

    def _answer(self, ask: Callable[..., Any], *question: Any, depends_on: Any = None) -> Any:
        if self._folder is None:
            return ask(sys.modules[MODULE], *question)
        try:
            file = os.stat(os.path.join(TORCH_DIR, "utils", "cpp_extension.py"))
        except OSError:
            return ask(importlib.import_module(MODULE), *question)
        torch_build = (TORCH_DIR, torch.version.git_version, file.st_ino, file.st_ctime_ns)
        installed = (_native.VERSION, torch_build, sys.prefix, sys.version)
        whole = (installed, ask.__name__, question, depends_on)
        path = f"{self._folder}/{hashlib.sha256(ascii(whole).encode()).hexdigest()[:32]}.torch"
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as known:
            return json.loads(known.read())
        answer = ask(importlib.import_module(MODULE), *question)
        with contextlib.suppress(OSError), temporary_beside(path) as new, open(new, "w") as kept:
            json.dump(answer, kept)
        return answer


@contextlib.contextmanager
def temporary_beside(path: str) -> Iterator[str]:
    """Ends up as `path`. Nobody sees it half written, and a mapping of the old one stays."""
    temporary = f"{path}.{os.uname().nodename}.{os.getpid()}.{threading.get_ident()}"
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _gpus(needed: bool) -> list[tuple[int, int]]:
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "") not in ("", "native"):
        return []
    gpus = [torch.cuda.get_device_capability(gpu) for gpu in range(torch.cuda.device_count())]
    if needed and not gpus:
        raise Error(
            "no GPU is visible, so there is none to build for. "
            'Name its architecture in TORCH_CUDA_ARCH_LIST, as in "8.0;9.0".'
        )
    return gpus


def _ask_parameters(module: ModuleType, function: str) -> list[list[Any]]:
    return [
        [it.name, it.kind.name, *([] if it.default is it.empty else [it.default])]
        for it in inspect.signature(getattr(module, function)).parameters.values()
    ]


def _with_globals(module: ModuleType, **replaced: Any) -> dict[str, Any]:
    """A copy of the module's namespace, whose functions see the copy. Other threads see nothing."""
    scope = dict(vars(module))
    for name, old in vars(module).copy().items():
        if isinstance(old, FunctionType) and old.__globals__ is vars(module):
            scope[name] = FunctionType(old.__code__, scope, name, old.__defaults__, old.__closure__)
            scope[name].__kwdefaults__ = old.__kwdefaults__
    scope.update(replaced)
    return scope


def _call_with_known(function: Callable[..., Any], known: dict[str, Any]) -> Any:
    return function(**{name: known[name] for name in inspect.signature(function).parameters})


def _ask_flags(module: ModuleType, cuda_flag: str | None, is_standalone: bool) -> dict[str, Any]:
    ninja: dict[str, Any] = {}
    scope = _with_globals(module, CUDA_HOME=_CUDA_HOME, _write_ninja_file=ninja.update)
    known: dict[str, Any] = {
        "path": "build.ninja",
        "name": NAME,
        "sources": ["main.cpp"],
        "extra_cflags": [USER_FLAGS],
        "extra_cuda_cflags": [cuda_flag] if cuda_flag else [],
        "extra_sycl_cflags": [],
        "extra_ldflags": [USER_FLAGS],
        "extra_include_paths": [],
        "with_cuda": cuda_flag is not None,
        "with_sycl": False,
        "is_standalone": is_standalone,
        "verbose": False,
    }
    try:
        known["extra_ldflags"] = _call_with_known(scope["_prepare_ldflags"], known)
        _call_with_known(scope["_write_ninja_file_to_build_library"], known)
        given = {kind: ninja[kind] or [] for kind in ("cflags", "cuda_cflags", "ldflags")}
    except KeyError as error:
        raise UnsupportedBuildError from error
    python_include = sysconfig.get_path("include", scheme="posix_prefix")
    folders = [_system_folder(flag) for flag in given["cflags"]]
    of_torch = [folder for folder in folders if _is_torchs(folder)]
    return {
        **{kind: _words(flags, [python_include, *of_torch]) for kind, flags in given.items()},
        "torch_includes": [folder[folder.rindex("/torch/include") + 7 :] for folder in of_torch],
        "python_include": python_include,
        "python_abi": sysconfig.get_config_var("EXT_SUFFIX"),
    }


def _is_torchs(folder: str) -> bool:
    return "/torch/include" in folder and os.path.realpath(folder).startswith(
        os.path.realpath(f"{TORCH_DIR}/include")
    )


def _unquoted(text: str) -> str:
    """torch quotes some flags for the shell, but not every path."""
    return "".join(shlex.split(text)) if text.startswith(("'", "-D")) else text


def _system_folder(flag: str) -> str:
    return _unquoted(flag[len("-isystem ") :]) if flag.startswith("-isystem ") else ""


def _words(flags: list[str], named_apart: list[str]) -> list[str]:
    return [
        f"-isystem{_system_folder(flag)}" if _system_folder(flag) else _unquoted(flag)
        for flag in flags
        if _CUDA_HOME not in flag and _system_folder(flag) not in named_apart
    ]
