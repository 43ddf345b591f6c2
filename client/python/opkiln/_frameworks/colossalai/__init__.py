"""Changes to ColossalAI, for the releases in which finding our modules is not enough."""

from __future__ import annotations

import functools
import importlib
import os
import platform
import re
import sys
from types import ModuleType
from typing import Any

from ..recognition import SOURCES, files_under, is_edited, sources_among

_MACHINE = "arm" if platform.machine() == "aarch64" else "x86"
# Each loader's extension: the name that ColossalAI gives it, and our module.
_EXTENSIONS = {
    "CPUAdamLoader": (f"cpu_adam_{_MACHINE}", "colossalai.cpu_adam"),
    "FusedOptimizerLoader": ("fused_optim_cuda", "colossalai.fused_optim"),
    "LayerNormLoader": ("layernorm_cuda", "colossalai.layer_norm"),
    "ScaledMaskedSoftmaxLoader": ("scaled_masked_softmax_cuda", "softmax.masked"),
    "ScaledUpperTriangleMaskedSoftmaxLoader": (
        "scaled_upper_triangle_masked_softmax_cuda",
        "softmax.causal",
    ),
}


def _import(stand_in: str) -> ModuleType:
    return importlib.import_module(f"opkiln._frameworks.{stand_in}")


def kernel_files() -> list[str]:
    folders = getattr(sys.modules.get("colossalai"), "__path__", ())
    return [file for folder in folders for file in files_under(os.path.join(folder, "kernel"))]


def _is_edited(stand_in: str, builder: Any = None) -> bool:
    """A builder, or an extension, may name other sources than the usual ones."""
    files = kernel_files()
    sources = sources_among(files, stand_in)
    if builder is not None:
        sources += filter(os.path.exists, builder.sources_files())
    return is_edited(stand_in, sources, files)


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

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name, self._module = name, module

    def is_available(self) -> bool:
        return True

    def assert_compatible(self) -> None:
        pass

    # Their names in 0.3.5 and 0.3.6.
    is_hardware_available, assert_hardware_compatible = is_available, assert_compatible

    def load(self) -> ModuleType:
        return self._module


def patch_loaders(loaders: Any) -> None:
    """From 0.3.5. Registering would not do: a loader checks the toolkit for every extension."""
    import torch

    replacements = []
    for loader, (name, stand_in) in _EXTENSIONS.items():
        if torch.version.hip and name.endswith("_cuda"):
            continue
        registry = getattr(loaders, loader).REGISTRY
        # An extension that has no sources is one that a fork has added.
        if any(not hasattr(it, "sources_files") or _is_edited(stand_in, it()) for it in registry):
            continue
        module = _import(stand_in)
        ours = functools.partial(_Extension, name, module)
        # A trial on a subclass, as a release may ask its extensions for what ours does not have.
        if type(loader, (getattr(loaders, loader),), {"REGISTRY": [ours]})().load() is not module:
            raise LookupError(f"its {loader} does not load from its registry")
        replacements.append((registry, ours))
    for registry, extension in replacements:
        registry[:] = [extension]


def patch_softmax(layer: Any) -> None:
    """From 0.3.5 it never loads the causal op, and before 0.3.7 not the masked one either."""
    import torch

    ops = {"scaled_masked_softmax": "masked", "scaled_upper_triang_masked_softmax": "causal"}
    for name, kind in ops.items():
        if not torch.version.hip and not _is_edited(f"softmax.{kind}"):
            setattr(layer, name, _import(f"softmax.{kind}"))


class _BuiltOnFirstUse:
    def __init__(self, build: Any) -> None:
        self._build = functools.lru_cache(maxsize=None)(build)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._build(), name)


def patch_builder(module: Any) -> None:
    """Up to 0.3.4."""
    builder = module.Builder
    if not hasattr(builder, "import_op"):
        # The first builders, of 0.2.0, compile attention and softmax as the package is imported.
        build = builder.load
        builder.load = lambda *arguments, **options: _BuiltOnFirstUse(
            functools.partial(build, *arguments, **options)
        )
        return
    import_prebuilt = builder.import_op

    def import_op(self: Any) -> Any:
        op = import_prebuilt(self)
        stand_in = getattr(op.__spec__, "loader_state", None)
        if stand_in in SOURCES and _is_edited(stand_in, self):
            raise ImportError(f"{op.__name__} has not been built from this fork's sources")
        return op

    builder.import_op = import_op
