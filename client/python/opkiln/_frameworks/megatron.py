"""Answers torch.utils.cpp_extension.load for the modules that Megatron and its forks JIT-build."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any

import torch

from opkiln._frameworks.recognition import bound_names, missing_from
from opkiln._jit.cpp_extension import loader

_SHIMS = {
    "scaled_masked_softmax_cuda": "softmax.masked",
    "scaled_softmax_cuda": "softmax.plain",
    "scaled_upper_triang_masked_softmax_cuda": "softmax.causal",
    # apex has another module of this name, which its sources tell apart.
    "fused_dense_cuda": "weight_gradient",
}


def stand_in(module: Any) -> None:
    loader.stand_in(module)
    if torch.version.hip:
        return
    build = module.load

    @functools.wraps(build)
    def load(*arguments: Any, **options: Any) -> Any:
        name = arguments[0] if arguments else options.get("name")
        if name not in _SHIMS:
            return build(*arguments, **options)
        given = inspect.signature(build).bind(*arguments, **options).arguments
        if not given.get("is_python_module", True):
            return build(*arguments, **options)
        # Megatron drops the result and imports the name, which must give this very module.
        sys.modules[name] = _shim(name, given["sources"]) or build(*arguments, **options)
        return sys.modules[name]

    module.load = load


def _shim(name: str, sources: Any) -> ModuleType | None:
    """Our module, unless the sources bind a function that it lacks, or none that we can see."""
    shim = importlib.import_module(f".{_SHIMS[name]}", __package__)
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    wanted = bound_names(map(os.fsdecode, paths))
    return shim if wanted and not missing_from(shim, wanted) else None
