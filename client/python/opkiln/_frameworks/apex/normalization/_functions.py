"""apex's autograd Functions. Megatron-LM reads the names of forward's arguments."""

from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from opkiln.torch._norms.op import NORM, NORM_FROM_OUTPUT
from opkiln.torch._rows.op import check_shape
from opkiln.torch._rows.routes import FUNCTION_IN_TORCH, KERNEL, route_for

Shape = Sequence[int]


def _backward(ctx: Any, dy: Tensor) -> Tuple[Optional[Tensor], ...]:
    # In every signature the tensors come first, and autograd ignores surplus Nones.
    wants_x, *wanted = ctx.needs_input_grad[:3]
    dx, _, *rest = ctx.op.backward(ctx, [dy], [wants_x, False, *wanted], ctx.op.gradients)
    return (dx, *rest, None, None, None)


def _define(name: str, centered: bool, parameters: int, is_mixed: bool = False) -> Any:
    """The output has the input's dtype, or if `is_mixed` the weight's."""

    def with_bias(
        ctx: Any,
        input: Tensor,
        weight: Any,
        bias: Any,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Any:
        route = route_for((input, weight, bias))
        from_output = memory_efficient and route in (KERNEL, FUNCTION_IN_TORCH)
        ctx.op = op = NORM_FROM_OUTPUT if from_output else NORM
        dims, dtype = check_shape(input, normalized_shape), (weight if is_mixed else input).dtype
        options = centered, dims, float(eps), dtype, input.dtype, 0.0, False
        return op.forward(ctx, route is KERNEL, options, input, None, weight, bias)

    def with_weight(
        ctx: Any, input: Any, weight: Any, shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Any:
        return with_bias(ctx, input, weight, None, shape, eps, memory_efficient)

    def plain(ctx: Any, input: Any, shape: Any, eps: float, memory_efficient: bool = False) -> Any:
        return with_bias(ctx, input, None, None, shape, eps, memory_efficient)

    forwards: Sequence[Callable[..., Any]] = plain, with_weight, with_bias
    members = {"forward": staticmethod(forwards[parameters]), "backward": staticmethod(_backward)}
    return type(name, (torch.autograd.Function,), {**members, "__module__": __name__})


FusedLayerNormFunction = _define("FusedLayerNormFunction", True, 0)
FusedLayerNormAffineFunction = _define("FusedLayerNormAffineFunction", True, 2)
FusedLayerNormAffineMixedDtypesFunction = _define(
    "FusedLayerNormAffineMixedDtypesFunction", True, 2, is_mixed=True
)
FusedRMSNormFunction = _define("FusedRMSNormFunction", False, 0)
FusedRMSNormAffineFunction = _define("FusedRMSNormAffineFunction", False, 1)
FusedRMSNormAffineMixedDtypesFunction = _define(
    "FusedRMSNormAffineMixedDtypesFunction", False, 1, is_mixed=True
)
