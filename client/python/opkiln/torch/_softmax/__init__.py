"""A scaled softmax with a mask, as attention has it."""

import math
from typing import Any, List, Optional, Sequence

import torch
import torch.fx
from torch import Tensor

from opkiln.torch._rows.op import (
    RowOp,
    Tensors,
    WrongTypeError,
    WrongValueError,
    as_torch_raises,
    contiguous,
)
from opkiln.torch._rows.routes import TORCH, is_plain_mask, route_for
from opkiln.torch._support import built_in


class _Kernels:
    @staticmethod
    def forward(x: Tensor, mask: Optional[Tensor], scale: float, causal: bool) -> List[Tensor]:
        x = x.contiguous()
        y = torch.empty_like(x)
        if mask is not None and (x.dim() > 4 or mask.dim() == 0 or not _has_rows_of(mask, x)):
            shape = x.shape if x.dim() > 4 else (*mask.shape[:-1], x.shape[-1])
            mask = mask.expand(shape).contiguous()
        try:
            built_in("softmax").forward(x, y, scale, mask, causal)
        except (TypeError, ValueError) as error:
            raise as_torch_raises(error) from None
        return [y]

    @staticmethod
    def backward(
        dy: Tensor, saved: Tensors, wanted: Sequence[bool], scale: float, *_: Any
    ) -> Tensors:
        dy, y = contiguous(dy, *saved)
        dx = torch.empty_like(y)
        try:
            built_in("softmax").backward(dy, y, dx, scale)
        except (TypeError, ValueError) as error:
            raise as_torch_raises(error) from None
        return dx, None


class _Formulas:
    @staticmethod
    def forward(x: Tensor, mask: Optional[Tensor], scale: float, causal: bool) -> List[Tensor]:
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
    def backward(dy: Tensor, saved: Any, wanted: Sequence[bool], scale: float, *_: Any) -> Tensors:
        wide = torch.promote_types(dy.dtype, torch.float32)
        dy, y = dy.to(wide), saved[0].to(wide)
        return (scale * y * (dy - (dy * y).sum(-1, keepdim=True))).to(saved[0].dtype), None


_SOFTMAX = RowOp(
    ("Tensor x", "Tensor? mask", "float scale", "bool causal"), _Kernels(), _Formulas()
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
    if not isinstance(x, torch.fx.Proxy):
        _check(x, scale, mask, causal)
    route = route_for(x) if is_plain_mask(mask) else TORCH
    if route is TORCH:
        return _Formulas.forward(x, mask, scale, causal)[0]
    y: Tensor = _SOFTMAX.run(route, x, mask, float(scale), bool(causal))
    return y


def input_gradient(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    """For callers that have an autograd.Function of their own."""
    gradient: Any = _SOFTMAX.gradients(dy, [y], [True, False], float(scale))[0]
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
