"""Makes DeepSpeed's builders return the modules in this folder."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from ..recognition import files_under, is_edited, sources_among

# Each op's builder and prebuilt module.
OPS = {
    "cpu_adam": ("CPUAdamBuilder", "deepspeed.ops.adam.cpu_adam_op"),
    "cpu_adagrad": ("CPUAdagradBuilder", "deepspeed.ops.adagrad.cpu_adagrad_op"),
    "cpu_lion": ("CPULionBuilder", "deepspeed.ops.lion.cpu_lion_op"),
    "fused_adam": ("FusedAdamBuilder", "deepspeed.ops.adam.fused_adam_op"),
    "fused_lamb": ("FusedLambBuilder", "deepspeed.ops.lamb.fused_lamb_op"),
    "fused_lion": ("FusedLionBuilder", "deepspeed.ops.lion.fused_lion_op"),
    "utils": ("UtilsBuilder", "deepspeed.ops.utils_op"),
}


def check_package(package: Any) -> None:
    if not any(f"{root}op_builder.builder" in sys.modules for root in ("deepspeed.ops.", "")):
        # It may only be imported later.
        importlib.import_module("deepspeed.ops.op_builder.builder")


def _serves(name: str) -> bool:
    if name not in OPS:
        return False
    if not name.startswith("fused_"):
        return True
    import torch

    # Releases before 0.8 have no accelerators.
    accelerators: Any = sys.modules.get("deepspeed.accelerator")
    device = accelerators.get_accelerator().device_name() if accelerators else "cuda"
    return device == "cpu" or (device == "cuda" and not torch.version.hip)


def _stand_in(builder: Any) -> ModuleType | None:
    """Our module for this builder, unless it would build or load other code than upstream's."""
    name = f"deepspeed.{builder.name}"
    files, sources = files_under(builder.deepspeed_src_path("csrc")), []
    with contextlib.suppress(Exception):  # Listing them may need a toolkit.
        sources = [builder.deepspeed_src_path(path) for path in builder.sources()]
    sources = list(filter(os.path.exists, sources)) or sources_among(files, name)
    if is_edited(name, sources, files):
        return None
    if not sources:
        with contextlib.suppress(ImportError):
            return importlib.import_module(OPS[builder.name][1])
    return importlib.import_module(f".{builder.name}", __name__)


def patch_builder(module: Any) -> None:
    own_load = module.OpBuilder.load

    @functools.wraps(own_load)
    def load(self: Any, *arguments: Any, **options: Any) -> Any:
        # ZenFlow's worker process runs inside DeepSpeed's own cpu_adam.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_ours = _serves(self.name) and not caller.startswith("deepspeed.runtime.zenflow")
        return (_stand_in(self) if is_ours else None) or own_load(self, *arguments, **options)

    module.OpBuilder.load = load


def patch_checkout_builder(module: Any) -> None:
    """A source checkout has a second copy of the builders. Other projects use that name too."""
    if hasattr(module, "OpBuilder"):
        patch_builder(module)


def patch_cpu_accelerator(module: Any) -> None:
    """Gives it builders for the ops that it has only for GPUs."""
    own_lookup = module.CPU_Accelerator.get_op_builder
    names = {builder: name for name, (builder, _) in OPS.items()}

    @functools.wraps(own_lookup)
    def get_op_builder(self: Any, class_name: str) -> Any:
        found = own_lookup(self, class_name)
        if class_name in names and getattr(found, "NAME", "") == "deepspeed_not_implemented":
            return _implemented(found, names[class_name])
        return found

    module.CPU_Accelerator.get_op_builder = get_op_builder


@functools.lru_cache(maxsize=None)
def _implemented(placeholder: Any, name: str) -> type:
    class_name, module_name = OPS[name]
    members = {
        "NAME": name,
        "absolute_name": lambda self: module_name,
        "load": placeholder.__base__.load,
        "jit_load": placeholder.load,  # It says that the op is not implemented.
    }
    return type(class_name, (placeholder,), members)


def patch_probes(module: Any) -> None:
    """DeepSpeed asks every builder whether it could build, which without a toolkit may raise."""
    for name, (class_name, _) in OPS.items():
        if name not in module.ALL_OPS and _serves(name):
            builder = module.get_accelerator().create_op_builder(class_name)
            if getattr(builder, "name", None) == name:
                module.ALL_OPS[name] = builder
    for name, builder in module.ALL_OPS.items():
        builder.is_compatible = functools.partial(_is_compatible, name, builder.is_compatible)


def _is_compatible(name: str, probe: Any, *arguments: Any, **options: Any) -> bool:
    try:
        return _serves(name) or bool(probe(*arguments, **options))
    except Exception:
        return False


def patch_installed_ops(module: Any) -> None:
    """Older releases wrote these tables once, when they were installed."""
    for name in filter(_serves, OPS):
        getattr(module, "installed_ops", {}).setdefault(name, False)
        getattr(module, "compatible_ops", {})[name] = True
