"""Describes a call of an op once for each signature of its arguments. CallCache then repeats it."""

import functools
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from opkiln._native import CallCache
from opkiln.torch._rows.op import WrongTypeError, WrongValueError


class Call(NamedTuple):
    function: Any
    arguments: Tuple[Any, ...]
    results: Any  # One of the arguments that are `empty`, or a list of such and None.


def prepared(describe: Callable[..., Call]) -> Callable[..., Any]:
    """`describe` may look at its tensors' layouts, but not at their values or addresses."""
    return CallCache(describe, _as_torch_raises)


def empty(
    model: Tensor, dtype: Optional[torch.dtype] = None, shape: Optional[Sequence[int]] = None
) -> Any:
    """Stands for a new tensor in each call."""
    shape = model.shape if shape is None else shape
    return functools.partial(torch.empty, shape, dtype=dtype or model.dtype, device=model.device)


def contiguous(*tensors: Optional[Tensor]) -> Sequence[Any]:
    return [it if it is None or it.is_contiguous() else (Tensor.contiguous, it) for it in tensors]


def _as_torch_raises(error: Exception) -> RuntimeError:
    return (WrongTypeError if isinstance(error, TypeError) else WrongValueError)(*error.args)
