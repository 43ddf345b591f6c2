"""Finds work that needs all ranks at once, which none may skip or leave to another."""

from __future__ import annotations

import inspect
import os
import re
import sys
from typing import Any, Iterable, Iterator

_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Without one of these a kernel can neither wait for another GPU nor signal one.
_SIGNALS = re.compile(r"""^\s*while\b|volatile|inline_asm|extern|shmem|["']sys["']""", re.MULTILINE)
_HOOKS = ("user_defined_pre_hook", "user_defined_post_hook", "_do_bench", "pre_run_hooks")


def is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return True
    return any(os.environ.get(name, "1") not in ("", "1") for name in _RANK_COUNTS)


def tuning_may_need_peers(tuner: Any, configs: list[Any], arguments: Iterable[Any]) -> bool:
    """True unless all that a triton.autotune kernel runs as it is measured is known not to."""
    if any(config.pre_hook for config in configs):
        return True
    layer = tuner
    while _is_tritons(type(layer)) and "run" not in vars(layer):
        if any(getattr(layer, name, None) for name in _HOOKS):
            break
        if hasattr(layer, "src"):
            return _may_signal([layer, *filter(callable, arguments)])
        layer = layer.fn
    return True


def _is_tritons(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("triton.")


def _may_signal(functions: list[Any]) -> bool:
    seen = set()
    while functions:
        function = functions.pop()
        if id(function) in seen or _is_tritons(function):
            continue
        seen.add(id(function))
        if not hasattr(function, "src") or _SIGNALS.search(function.src):
            return True
        functions += filter(callable, _named_in(function))
    return False


def _named_in(kernel: Any) -> Iterator[Any]:
    scope = {**kernel.fn.__globals__, **inspect.getclosurevars(kernel.fn).nonlocals}
    for dotted in set(re.findall(r"(?<![\w.])[A-Za-z_][\w.]*", kernel.src)):
        first, *rest = dotted.split(".")
        value = scope.get(first)
        for name in rest:
            value = getattr(value, name, None) if inspect.ismodule(value) else value
        yield _unwrapped(value)


def _unwrapped(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value
