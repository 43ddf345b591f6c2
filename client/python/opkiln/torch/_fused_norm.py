"""A norm together with what surrounds it: a residual, a weight offset, a scale and a shift."""

from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from opkiln.torch._norms import formulas
from opkiln.torch._norms.fused_passes import PARAMETERS, Formulas, Kernels
from opkiln.torch._rows.op import RowOp, Tensors, WrongValueError, check_shape
from opkiln.torch._rows.routes import TORCH, route_for

_MOST_SAMPLES = 65535


class _FusedNorm(RowOp):
    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        x, residual, weight, bias, *ctx.options = arguments
        ctx.save_for_backward(x if residual is None else results[1], weight, bias, *results[2:])
        ctx.shares_gradient = residual is not None and residual.dtype is x.dtype

    def backward(
        self, ctx: Any, dys: Sequence[Tensor], wanted: Sequence[bool], run: Callable[..., Tensors]
    ) -> Tensors:
        if not ctx.shares_gradient:
            return super().backward(ctx, dys, wanted, run)
        dx, _, *rest = super().backward(ctx, dys, [True, False, *wanted[2:]], run)
        return [dx if wanted[0] else None, dx if wanted[1] else None, *rest]


FUSED_NORM = _FusedNorm(PARAMETERS, Kernels(), Formulas(), outputs=2)
FUSED_NORM.define_custom_op("fused_norm")


def normalize_fused(
    centered: bool,
    x: Tensor,
    shape: Sequence[int],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: Any,
    dtype: Optional[torch.dtype],
    residual: Optional[Tensor],
    offset: float,
    scale: Optional[Tensor],
    shift: Optional[Tensor],
) -> Any:
    """As `normalize`. With a residual, it returns the sum too."""
    if offset and weight is None:
        raise WrongValueError("weight_offset is added to a weight, and there is none")
    route = route_for(x, residual, weight, bias, scale, shift)
    dtype = dtype or x.dtype
    if route is TORCH or eps < 0 or (residual is not None and residual.shape != x.shape):
        total = x if residual is None else x + residual
        y = _in_torch(centered, total, shape, weight, bias, eps, offset)
        y = _modulated(y, _aligned(scale, total, shape), _aligned(shift, total, shape)).to(dtype)
        return y if residual is None else (y, total)

    dims = check_shape(x, shape)
    if residual is not None:
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    scale, shift = _aligned(scale, x, shape), _aligned(shift, x, shape)
    leading = _sample_dimensions(x, dims, scale, shift)
    if leading is not None:
        scale, shift = (_one_row_each(it, x, dims, leading) for it in (scale, shift))
        weight, bias, offset = _folded(weight, bias, offset, scale, shift)
        scale = shift = None
    options = centered, dims, eps, float(offset), leading is not None, dtype, x.dtype
    y, total = FUSED_NORM.run(route, x, residual, weight, bias, *options)
    y = _modulated(y, scale, shift).to(dtype)
    return y if residual is None else (y, total)


def _wide(tensor: Tensor) -> Tensor:
    """At least float32, also in a graph of torch.fx, which knows no dtypes."""
    if isinstance(tensor, Tensor):
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor * tensor.new_ones(1, dtype=torch.float32)


def _in_torch(
    centered: bool, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, offset: float
) -> Tensor:
    y = formulas.output(centered, _wide(x), None, None, shape, eps, None)
    y = y if weight is None else y * (_wide(weight) + offset)
    return y if bias is None else y + bias


def _modulated(y: Tensor, scale: Optional[Tensor], shift: Optional[Tensor]) -> Tensor:
    y = y if scale is None else y * (1 + _wide(scale))
    return y if shift is None else y + shift


def _aligned(tensor: Any, x: Tensor, shape: Sequence[int]) -> Any:
    """A tensor with fewer dimensions than x has its first ones for x's first ones."""
    if not isinstance(tensor, Tensor):
        return tensor
    leading, missing = tensor.dim() - len(shape), x.dim() - tensor.dim()
    fits = leading >= 0 and missing >= 0 and tensor.shape[leading:] == tuple(shape)
    if not fits or any(
        own != 1 and own != its for own, its in zip(tensor.shape[:leading], x.shape)
    ):
        raise WrongValueError(
            f"scale and shift must have some of the first dimensions of the input, or 1 for those,"
            f" and then {tuple(shape)}. For an input of shape {tuple(x.shape)}, one has"
            f" {tuple(tensor.shape)}"
        )
    return tensor.reshape(*tensor.shape[:leading], *[1] * missing, *shape) if missing else tensor


def _sample_dimensions(x: Tensor, dims: int, *modulations: Optional[Tensor]) -> Optional[int]:
    """How many of x's dimensions they vary along, or None if the kernels are not to apply them.

    With a value for each row there is nothing to save, and the kernels would need much memory.
    """
    given = [it for it in modulations if it is not None]
    leading = x.dim() - dims
    while leading > 0 and all(it.shape[leading - 1] == 1 for it in given):
        leading -= 1
    samples = x.shape[:leading].numel()
    is_shared = leading == 0 or leading < x.dim() - dims
    return leading if given and is_shared and 0 < samples <= _MOST_SAMPLES else None


def _one_row_each(tensor: Optional[Tensor], x: Tensor, dims: int, leading: int) -> Optional[Tensor]:
    if tensor is None:
        return None
    whole = tensor.expand(*x.shape[:leading], *tensor.shape[leading:])
    return whole.reshape(x.shape[:leading].numel(), *x.shape[-dims:])


def _folded(
    weight: Any, bias: Any, offset: float, scale: Any, shift: Any
) -> Tuple[Any, Any, float]:
    """The weight, bias and offset of each sample. Autograd carries their gradients back."""
    if weight is None and bias is None:
        return scale, shift, 0.0 if scale is None else 1.0
    factor = torch.ones_like(_wide(shift)) if scale is None else 1 + _wide(scale)
    if bias is not None:
        shift = bias * factor if shift is None else bias * factor + shift
    weight = factor if weight is None else (_wide(weight) + offset) * factor
    return weight, None if shift is None else shift.to(weight.dtype), 0.0
