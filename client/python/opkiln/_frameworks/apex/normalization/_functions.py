"""apex's autograd Functions. Megatron-LM reads the names of forward's arguments."""

from typing import Any, Optional, Sequence, Tuple

import torch
from torch import Tensor

from opkiln.torch._norms.op import NORM, NORM_FROM_OUTPUT
from opkiln.torch._rows.op import check_shape
from opkiln.torch._rows.routes import FUNCTION_IN_TORCH, KERNEL, route_for

Shape = Sequence[int]


def _forward(
    ctx: Any,
    centered: bool,
    tensors: Tuple[Tensor, Optional[Tensor], Optional[Tensor]],
    shape: Shape,
    eps: float,
    like: Tensor,
    memory_efficient: bool,
) -> Tensor:
    route = route_for(*tensors)
    from_output = memory_efficient and route in (KERNEL, FUNCTION_IN_TORCH)
    ctx.op = op = NORM_FROM_OUTPUT if from_output else NORM
    dims = check_shape(tensors[0], shape)
    y: Tensor = op.forward(ctx, route is KERNEL, centered, *tensors, dims, float(eps), like.dtype)
    return y


class _Function(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tuple[Optional[Tensor], ...]:
        # In every signature the tensors come first, and autograd ignores surplus Nones.
        gradients = ctx.op.backward(ctx, [dy], ctx.needs_input_grad, ctx.op.gradients)
        return (*gradients, None, None, None)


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
        tensors = input, weight, bias
        return _forward(ctx, True, tensors, normalized_shape, eps, input, memory_efficient)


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
        tensors = input, weight, bias
        return _forward(ctx, True, tensors, normalized_shape, eps, weight, memory_efficient)


class FusedLayerNormFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        tensors = input, None, None
        return _forward(ctx, True, tensors, normalized_shape, eps, input, memory_efficient)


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
        tensors = input, weight, None
        return _forward(ctx, False, tensors, normalized_shape, eps, input, memory_efficient)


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
        tensors = input, weight, None
        return _forward(ctx, False, tensors, normalized_shape, eps, weight, memory_efficient)


class FusedRMSNormFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        tensors = input, None, None
        return _forward(ctx, False, tensors, normalized_shape, eps, input, memory_efficient)
