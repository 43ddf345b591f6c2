"""Changes to ColossalAI, for the releases in which finding our modules is not enough."""

from __future__ import annotations

import functools
import importlib
import os
import platform
import re
from types import ModuleType
from typing import Any

from ..recognition import bound_names, missing_from

# Each loader's extension: the name that ColossalAI gives it, and our module.
_EXTENSIONS = {
    "CPUAdamLoader": (
        f"cpu_adam_{'arm' if platform.machine() == 'aarch64' else 'x86'}",
        ".cpu_adam",
    ),
    "FusedOptimizerLoader": ("fused_optim_cuda", ".fused_optim"),
    "LayerNormLoader": ("layernorm_cuda", ".layer_norm"),
    "ScaledMaskedSoftmaxLoader": ("scaled_masked_softmax_cuda", "..softmax.masked"),
    "ScaledUpperTriangleMaskedSoftmaxLoader": (
        "scaled_upper_triangle_masked_softmax_cuda",
        "..softmax.causal",
    ),
}


def check_package(package: Any) -> None:
    version = str(getattr(package, "__version__", ""))
    has_loaders = any(
        os.path.exists(os.path.join(folder, "kernel", "kernel_loader.py"))
        for folder in getattr(package, "__path__", ())
    )
    if [int(number) for number in re.findall(r"\d+", version)] >= [0, 3, 5] and not has_loaders:
        raise LookupError(f"{version} has no kernel_loader")


class _Extension:
    priority = 1

    def __init__(self, name: str, shim: ModuleType) -> None:
        self.name, self._shim = name, shim

    def is_available(self) -> bool:
        return True

    def assert_compatible(self) -> None:
        pass

    # Their names in 0.3.5 and 0.3.6.
    is_hardware_available, assert_hardware_compatible = is_available, assert_compatible

    def load(self) -> ModuleType:
        return self._shim


def patch_loaders(loaders: Any) -> None:
    """From 0.3.5. Registering would not do: a loader checks the toolkit for every extension."""
    import torch

    replacements = []
    for loader, (name, shim_name) in _EXTENSIONS.items():
        if torch.version.hip and name.endswith("_cuda"):
            continue
        registry = getattr(loaders, loader).REGISTRY
        shim = importlib.import_module(shim_name, __name__)
        for extension in registry:
            sources = extension().sources_files() if hasattr(extension, "sources_files") else ()
            if missing := missing_from(shim, bound_names(sources)):
                raise LookupError(f"its {name} also has {', '.join(missing)}")
        ours = functools.partial(_Extension, name, shim)
        # A trial on a subclass, as a release may ask its extensions for what ours does not have.
        if type(loader, (getattr(loaders, loader),), {"REGISTRY": [ours]})().load() is not shim:
            raise LookupError(f"its {loader} does not load from its registry")
        replacements.append((registry, ours))
    for registry, extension in replacements:
        registry[:] = [extension]


def patch_softmax(layer: Any) -> None:
    """From 0.3.5 it never loads the causal op, and before 0.3.7 not the masked one either."""
    import torch

    if not torch.version.hip:
        layer.scaled_masked_softmax = importlib.import_module("..softmax.masked", __name__)
        causal = importlib.import_module("..softmax.causal", __name__)
        layer.scaled_upper_triang_masked_softmax = causal


class _BuiltOnFirstUse:
    def __init__(self, build: Any) -> None:
        self._build = functools.lru_cache(maxsize=None)(build)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._build(), name)


def patch_builder(module: Any) -> None:
    """The first builders, of 0.2.0, compile attention and softmax while the package is imported."""
    builder = module.Builder
    if not hasattr(builder, "import_op"):
        build = builder.load
        builder.load = lambda *arguments, **options: _BuiltOnFirstUse(
            functools.partial(build, *arguments, **options)
        )
