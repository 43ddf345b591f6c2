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

from opkiln._frameworks.recognition import files_in, find_unknown

_STAND_INS = {
    "scaled_masked_softmax_cuda": "softmax.masked",
    "scaled_softmax_cuda": "softmax.plain",
    "scaled_upper_triang_masked_softmax_cuda": "softmax.causal",
    "fused_dense_cuda": "weight_gradient",
}


def patch_load(module: Any) -> None:
    if torch.version.hip:
        return
    build = module.load

    @functools.wraps(build)
    def load(*arguments: Any, **options: Any) -> Any:
        name = arguments[0] if arguments else options.get("name")
        if name not in _STAND_INS:
            return build(*arguments, **options)
        given = inspect.signature(build).bind(*arguments, **options).arguments
        if not given.get("is_python_module", True):
            return build(*arguments, **options)
        # Megatron drops the result and imports the name, which must give this very module.
        sys.modules[name] = _stand_in(_STAND_INS[name], given) or build(*arguments, **options)
        return sys.modules[name]

    module.load = load


def _stand_in(name: str, given: dict[str, Any]) -> ModuleType | None:
    """Our module, if the sources that it is to be built from are upstream's."""
    paths = given["sources"]
    sources = list(map(os.fsdecode, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
    folders = {os.path.dirname(source) for source in sources}
    folders.update(map(os.fsdecode, given.get("extra_include_paths") or ()))
    if not sources or find_unknown(name, sources, files_in(folders)):
        return None
    return importlib.import_module(f".{name}", __package__)
