"""apex's autograd Functions. Megatron-LM reads the names of forward's arguments."""

from typing import Any, Optional, Sequence, Tuple

import torch
from torch import Tensor

from opkiln._frameworks.calls import check_shape
from opkiln.torch._norm_autograd import _Norm

Shape = Sequence[int]


def _options(
    centered: bool, x: Tensor, shape: Shape, eps: float, like: Tensor, memory_efficient: bool
) -> Any:
    check_shape(x, shape)
    return centered, len(shape), float(eps), like.dtype, bool(memory_efficient)


class _Function(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tuple[Optional[Tensor], ...]:
        # In every signature the tensors come first, and autograd ignores surplus Nones.
        return (*_Norm.backward(ctx, dy), None, None)


class FusedLayerNormAffineFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = _options(True, input, normalized_shape, eps, input, memory_efficient)
        return _Norm.forward(ctx, input, weight, bias, options)


class FusedLayerNormAffineMixedDtypesFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = _options(True, input, normalized_shape, eps, weight, memory_efficient)
        return _Norm.forward(ctx, input, weight, bias, options)


class FusedLayerNormFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        options = _options(True, input, normalized_shape, eps, input, memory_efficient)
        return _Norm.forward(ctx, input, None, None, options)


class FusedRMSNormAffineFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = _options(False, input, normalized_shape, eps, input, memory_efficient)
        return _Norm.forward(ctx, input, weight, None, options)


class FusedRMSNormAffineMixedDtypesFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        options = _options(False, input, normalized_shape, eps, weight, memory_efficient)
        return _Norm.forward(ctx, input, weight, None, options)


class FusedRMSNormFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        options = _options(False, input, normalized_shape, eps, input, memory_efficient)
        return _Norm.forward(ctx, input, None, None, options)
