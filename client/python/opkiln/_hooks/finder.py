"""Decides which imports are ours. It is loaded on its own, and so imports nothing from opkiln."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_METASEQ_KERNELS = "metaseq.modules.megatron.fused_kernels"

# Native modules, and the files that take their place whether or not they exist.
CPU_MODULES = {
    "cpu_adam": "colossalai/cpu_adam.py",
    "colossalai._C.cpu_optim": "colossalai/cpu_adam.py",
    "colossalai._C.cpu_adam": "colossalai/cpu_adam.py",
    "colossalai._C.cpu_adam_x86": "colossalai/cpu_adam.py",
    "colossalai._C.cpu_adam_arm": "colossalai/cpu_adam.py",
}
GPU_MODULES = {
    "colossal_C": "colossalai/fused_optim.py",
    "colossalai._C.fused_optim": "colossalai/fused_optim.py",
    "colossalai._C.fused_optim_cuda": "colossalai/fused_optim.py",
    "colossal_layer_norm_cuda": "colossalai/layer_norm.py",
    "colossalai._C.layer_norm": "colossalai/layer_norm.py",
    "colossalai._C.layernorm": "colossalai/layer_norm.py",
    "colossalai._C.layernorm_cuda": "colossalai/layer_norm.py",
    "colossalai._C.scaled_masked_softmax": "softmax/masked.py",
    "colossalai._C.scaled_masked_softmax_cuda": "softmax/masked.py",
    "colossalai._C.scaled_upper_triang_masked_softmax": "softmax/causal.py",
    "colossalai._C.scaled_upper_triangle_masked_softmax": "softmax/causal.py",
    "colossalai._C.scaled_upper_triangle_masked_softmax_cuda": "softmax/causal.py",
    "amp_C": "amp_c.py",
    "apex_C": "apex_c.py",
    "dropout_layer_norm": "dropout_layer_norm.py",
    "fused_layer_norm_cuda": "fused_layer_norm_cuda.py",
    "fused_weight_gradient_mlp_cuda": "weight_gradient.py",
    "scaled_masked_softmax_cuda": "softmax/masked.py",
    "scaled_softmax_cuda": "softmax/plain.py",
    "scaled_upper_triang_masked_softmax_cuda": "softmax/causal.py",
    f"{_METASEQ_KERNELS}.scaled_masked_softmax_cuda": "softmax/masked.py",
    f"{_METASEQ_KERNELS}.scaled_upper_triang_masked_softmax_cuda": "softmax/causal.py",
}

# Modules that are changed once they have run, by a function in a module of opkiln.
_COLOSSALAI, _DEEPSPEED = "_frameworks.colossalai", "_frameworks.deepspeed"
_INDUCTOR, _TRITON = "_jit.inductor", "_jit.triton"
_PATCHES = {
    "colossalai": (_COLOSSALAI, "check_package"),
    "colossalai.kernel.kernel_loader": (_COLOSSALAI, "patch_loaders"),
    "colossalai.kernel.op_builder.builder": (_COLOSSALAI, "patch_builder"),
    "colossalai.nn.layer.scaled_softmax": (_COLOSSALAI, "patch_softmax"),
    "deepspeed": (_DEEPSPEED, "check_package"),
    "deepspeed.accelerator.cpu_accelerator": (_DEEPSPEED, "patch_cpu_accelerator"),
    "deepspeed.git_version_info": (_DEEPSPEED, "patch_installed_ops"),
    "deepspeed.ops.op_builder.all_ops": (_DEEPSPEED, "patch_probes"),
    "deepspeed.ops.op_builder.builder": (_DEEPSPEED, "patch_builder"),
    "op_builder.builder": (_DEEPSPEED, "patch_checkout_builder"),
    "torch._functorch._aot_autograd.autograd_cache": (_INDUCTOR, "patch_autograd_cache"),
    "torch._inductor.codecache": (_INDUCTOR, "patch_codecache"),
    "torch._inductor.runtime.triton_heuristics": (_INDUCTOR, "patch_heuristics"),
    "torch._inductor.utils": (_INDUCTOR, "patch_utils"),
    "torch.utils.cpp_extension": ("_frameworks.megatron", "stand_in"),
    "triton.compiler.compiler": (_TRITON, "patch_compiler"),
    "triton.runtime.autotuner": (_TRITON, "patch_autotuner"),
    "triton.runtime.cache": (_TRITON, "patch_cache"),
}

# The patching modules that have met a version which they do not recognise.
_withdrawn: set[str] = set()


def find_spec(hook: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    def find_theirs(wanted: str = name) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(hook) + 1 :]:
            spec = finder.find_spec(wanted, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None

    if name == "opkiln":
        # The shims are private to one release, so another that is installed here will not do.
        return spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
    if name.startswith("colossal") and _COLOSSALAI in _withdrawn:
        return None
    if name in _PATCHES:
        spec = find_theirs()
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec
    if name in ("colossalai._C", _METASEQ_KERNELS):
        # An install without binaries may lack the folder that would hold them.
        return find_theirs() or ModuleSpec(name, None, is_package=True)
    if name == "fused_dense_cuda" and "metaseq" in sys.modules and not _is_on_rocm():
        # metaseq wants Megatron's module. Everyone else means apex's, which has other functions.
        return find_theirs() or _ours(name, "weight_gradient.py")
    if name == "apex" and hook.serves_apex and not _is_on_rocm():
        spec = find_theirs()
        return spec if has_folder(spec, "normalization") else _ours(name, "apex/__init__.py")
    if name == "cpu_adam":
        # Anyone may have a module of this name. It is ColossalAI's until that moved it into _C.
        colossalai = find_theirs("colossalai")
        if colossalai is None or has_folder(colossalai, "_C"):
            return None
    file = CPU_MODULES.get(name) or (None if _is_on_rocm() else GPU_MODULES.get(name))
    return _ours(name, file) if file else None


def has_folder(package: ModuleSpec | None, name: str) -> bool:
    folders = package.submodule_search_locations if package else None
    return any(os.path.isdir(os.path.join(folder, name)) for folder in folders or ())


def _ours(name: str, file: str) -> ModuleSpec | None:
    return spec_from_file_location(name, os.path.join(_PACKAGE, "_frameworks", file))


def _is_on_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


def _patch(module: ModuleType) -> None:
    patcher, function = _PATCHES[module.__name__]
    if patcher in _withdrawn:
        return
    try:
        getattr(importlib.import_module(f"opkiln.{patcher}"), function)(module)
    except Exception as error:
        _withdrawn.add(patcher)
        warnings.warn(
            f"opkiln does not recognise this version of {module.__name__} ({error}), and leaves it"
            " to build its own code. Try a newer opkiln.",
            stacklevel=1,
        )
