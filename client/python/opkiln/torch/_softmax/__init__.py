"""A scaled softmax with a mask, as attention has it."""

import math
from typing import Any, List, Optional, Sequence

import torch
import torch.fx
from torch import Tensor

from opkiln.torch._rows.calls import Call, contiguous, empty, prepared
from opkiln.torch._rows.op import Options, RowOp, Tensors, WrongTypeError, WrongValueError
from opkiln.torch._rows.routes import KERNEL, TORCH, is_plain_mask, route_for
from opkiln.torch._support import built_in


def _describe_forward(options: Options, tensors: Any) -> Call:
    (scale, causal), (x, mask) = options, tensors
    if mask is not None and (x.dim() > 4 or mask.dim() == 0 or not _has_rows_of(mask, x)):
        shape = x.shape if x.dim() > 4 else (*mask.shape[:-1], x.shape[-1])
        mask = lambda it: it.expand(shape).contiguous(), mask
    y = empty(x)
    return Call(built_in("softmax").forward, (*contiguous(x), y, scale, mask, causal), [y])


def _describe_backward(options: Options, dy: Tensor, saved: Any, _wanted: Any) -> Call:
    dx = empty(saved[0])
    return Call(built_in("softmax").backward, (*contiguous(dy, *saved), dx, options[0]), [dx, None])


class _Kernels:
    forward, backward = prepared(_describe_forward), prepared(_describe_backward)


class _Formulas:
    @staticmethod
    def forward(options: Options, tensors: Any) -> List[Tensor]:
        (scale, causal), (x, mask) = options, tensors
        # The product is at least float32, also in a graph of torch.fx, which knows no dtypes.
        scores = x * x.new_ones(1, dtype=torch.float32) * scale
        if mask is not None:
            scores = scores.masked_fill(mask != 0, -math.inf)
        if causal:
            everything = x.new_ones(x.shape[-2:], dtype=torch.bool)
            scores = scores.masked_fill(everything.triu(x.shape[-1] - x.shape[-2] + 1), -math.inf)
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
        y = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
        return [y.to(x.dtype)]

    @staticmethod
    def backward(options: Options, dy: Tensor, saved: Any, wanted: Sequence[bool]) -> Tensors:
        scale, wide = options[0], torch.promote_types(dy.dtype, torch.float32)
        dy, y = dy.to(wide), saved[0].to(wide)
        return (scale * y * (dy - (dy * y).sum(-1, keepdim=True))).to(saved[0].dtype), None


_SOFTMAX = RowOp(
    ("Tensor x", "Tensor? mask"), ("float scale", "bool causal"), _Kernels(), _Formulas()
)
_SOFTMAX.define_custom_op("scaled_softmax")


def scaled_softmax(
    x: Tensor, scale: float, mask: Optional[Tensor] = None, causal: bool = False
) -> Tensor:
    """The softmax of `scale * x` over the last dimension, in x's dtype.

    `mask` is bool or uint8 and broadcasts to x. Where it is true, the result is 0. With `causal`,
    the last row of each matrix sees all columns, and each row before it one fewer. A row that sees
    nothing gives zeros.
    """
    route = route_for((x,)) if is_plain_mask(mask) else TORCH
    if route is KERNEL:
        return _without_gradient(x, scale, mask, bool(causal))[0]  # type: ignore[no-any-return]
    if not isinstance(x, torch.fx.Proxy):
        _check(x, scale, mask, causal)
    if route is TORCH:
        return _Formulas.forward((scale, causal), (x, mask))[0]
    y: Tensor = _SOFTMAX.run(route, (float(scale), bool(causal)), (x, mask))
    return y


@prepared
def _without_gradient(x: Tensor, scale: Any, mask: Optional[Tensor], causal: bool) -> Call:
    _check(x, scale, mask, causal)
    return _describe_forward((float(scale), causal), (x, mask))


def input_gradient(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    """For callers that have an autograd.Function of their own."""
    gradient: Any = _SOFTMAX.gradients((float(scale), False), dy, [y], [True, False])[0]
    return gradient  # type: ignore[no-any-return]


def _has_rows_of(mask: Tensor, x: Tensor) -> bool:
    return mask.shape[-1] == x.shape[-1] and mask.stride(-1) == 1


def _check(x: Tensor, scale: Any, mask: Optional[Tensor], causal: bool) -> None:
    if isinstance(scale, Tensor):
        raise WrongTypeError("scale must be a number; multiply x by a tensor beforehand")
    if not x.is_floating_point():
        raise WrongTypeError(f"x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    if x.dim() < 1 + causal:
        raise WrongValueError(f"x must have {1 + causal} or more dimensions, not {x.dim()}")
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.uint8):
        raise WrongTypeError(f"mask must be bool or uint8, not {mask.dtype}; add any other to x")
    pairs = zip(reversed(mask.shape), reversed(x.shape))
    if mask.dim() > x.dim() or any(own != 1 and own != wanted for own, wanted in pairs):
        raise WrongValueError(
            f"mask, of shape {tuple(mask.shape)}, must broadcast to x, of shape {tuple(x.shape)}"
        )
