"""Calls our ops as the frameworks' native functions behave: any layout, RuntimeError."""

from __future__ import annotations

import functools
from typing import Any, List, Sequence

import torch
from torch import Tensor

import opkiln

TensorLists = Sequence[List[Tensor]]

_load = functools.lru_cache(maxsize=None)(opkiln.load_op)


def cpu_adam(*tensors: Any, **options: Any) -> None:
    _call(_load("cpu_adam").step, tensors, options)


def fused(function: str, *tensors: Any, **options: Any) -> None:
    _call(getattr(_load("fused_optim"), function), tensors, options)


def adam_options(
    step: Any, lr: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any, bias_correction: Any
) -> dict[str, Any]:
    """pybind11 takes anything that converts to a number, and callers do pass tensors."""
    return {
        "step": int(step),
        "lr": float(lr),
        "beta1": float(beta1),
        "beta2": float(beta2),
        "eps": float(eps),
        "weight_decay": float(weight_decay),
        "bias_correction": bool(bias_correction),
    }


def grad_multiplier(divisor: Any) -> float:
    """The frameworks pass -1 for no divisor."""
    return 1 / float(divisor) if divisor > 0 else 1.0


def unpack(lists: TensorLists, count: int, optional: int = 0) -> list[Any]:
    """The lists of a multi-tensor call, with None for each optional one that was left out."""
    if not count <= len(lists) <= count + optional:
        expected = f"{count} or {count + optional}" if optional else count
        raise RuntimeError(f"expected {expected} lists of tensors, but got {len(lists)}")
    return [*lists, *[None] * (count + optional - len(lists))]


def upload(p: Tensor, copy: Tensor | None) -> None:
    """Gives a parameter that was updated on the CPU to its copy, which may be on a GPU."""
    if copy is not None:
        copy.detach().copy_(p.detach().reshape_as(copy))


def _call(function: Any, tensors: Sequence[Any], options: dict[str, Any]) -> None:
    # The op checks everything before it writes, so ordinary tensors need no checks in Python.
    try:
        function(*tensors, **options)
        return
    except (TypeError, ValueError):
        pass
    try:
        _call_on_contiguous_copies(function, tensors, options)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


def _call_on_contiguous_copies(
    function: Any, tensors: Sequence[Any], options: dict[str, Any]
) -> None:
    copies: dict[Any, tuple[Tensor, Tensor, int]] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [convert(item) for item in value]
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_contiguous():
            return value
        # Tied tensors share their copy, or else one update would be lost.
        memory = value.data_ptr(), value.dtype, value.shape, value.stride()
        if memory not in copies:
            # An inference tensor has no version, by which to see that the op wrote to it.
            with torch.inference_mode(False):
                copy = value.detach().contiguous()
            copies[memory] = value, copy, copy._version
        return copies[memory][1]

    function(*convert(tensors), **{name: convert(value) for name, value in options.items()})
    for tensor, copy, version in copies.values():
        if copy._version != version:
            tensor.detach().copy_(copy)
