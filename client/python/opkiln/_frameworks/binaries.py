"""Loads a framework's own binary, and our stand-in only if that binary cannot run here.

Such binaries are built by their users, so nothing tells upstream's from a fork's.
"""

from __future__ import annotations

import functools
import importlib
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import BuiltinFunctionType, ModuleType
from typing import Any

# A binary for another torch or GPU may load, and then fail like this before it has done anything.
_MISFITS = (
    "memory format option is only supported by strided tensors",
    "no kernel image is available for execution",
)


def _load(spec: Any) -> ModuleType:
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class BinaryLoader:
    def __init__(self, binary: ModuleSpec, stand_in: ModuleSpec) -> None:
        self._binary, self._stand_in = binary, stand_in

    def create_module(self, _: ModuleSpec) -> ModuleType:
        importlib.import_module("torch")  # No binary loads before torch's libraries.
        try:
            module = _load(self._binary)
        except ImportError as error:
            return self._load_stand_in(error)
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType):
                setattr(module, name, self._with_fallback(module, name, value))
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Only running a module shows whether it loads, so create_module has done that."""

    def _load_stand_in(self, error: Exception) -> ModuleType:
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"{self._binary.origin} cannot run here ({reason}), so opkiln's {self._binary.name}"
            " takes its place. If you have edited its sources, build it again.",
            stacklevel=1,
        )
        return _load(self._stand_in)

    def _with_fallback(self, module: ModuleType, name: str, function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal function
            try:
                return function(*arguments, **options)
            except RuntimeError as error:
                if not any(misfit in str(error) for misfit in _MISFITS):
                    raise
                ours = vars(self._load_stand_in(error))
                if name not in ours:
                    raise
            # The binary's other functions would fail too.
            vars(module).update({key: it for key, it in ours.items() if not key.startswith("_")})
            function = ours[name]
            return function(*arguments, **options)

        return call
