"""A norm together with what surrounds it: a residual, a weight offset, a scale and a shift."""

from typing import Any, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import Proxy

from opkiln.torch._norms import kernels
from opkiln.torch._norms.formulas import wide_output, widened
from opkiln.torch._norms.op import NORM
from opkiln.torch._rows.op import WrongValueError, check_shape
from opkiln.torch._rows.routes import KERNEL, TORCH, route_for

_MOST_SAMPLES = 65535


def default_eps(x: Tensor) -> Optional[float]:
    """RMSNorm's. A graph of torch.fx leaves it open until it runs, and so knows the dtype."""
    if isinstance(x, Proxy):
        return None
    return 2.0**-52 if x.dtype in (torch.float64, torch.complex128) else 2.0**-23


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
    route = route_for((x, residual, weight, bias, scale, shift))
    for it in (weight, bias, residual, scale, shift) if route is TORCH else ():
        # An optional input of a graph of torch.fx may turn out to be None, so the call stays whole.
        if isinstance(it, Proxy) and it.node.op == "placeholder" and it.node.args:
            arguments = centered, x, shape, weight, bias, eps, dtype, residual, offset, scale, shift
            return it.tracer.create_proxy("call_function", normalize_fused, arguments, {})
    eps = default_eps(x) if eps is None else eps
    dtype = dtype or x.dtype
    if route is TORCH or eps < 0 or (residual is not None and residual.shape != x.shape):
        total = x if residual is None else x + residual
        y = wide_output(centered, total, weight, bias, shape, eps, offset)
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
    options = centered, dims, eps, dtype, x.dtype, float(offset), leading is not None
    if route is KERNEL:
        y, *sums = kernels.forward(options, (x, residual, weight, bias), False)
    else:
        outputs = NORM.run(route, options, (x, residual, weight, bias))
        y, *sums = [outputs] if residual is None else outputs
    if scale is not None or shift is not None:
        y = _modulated(y, scale, shift).to(dtype)
    return y if residual is None else (y, *sums)


def _modulated(y: Tensor, scale: Optional[Tensor], shift: Optional[Tensor]) -> Tensor:
    y = y if scale is None else y * (1 + widened(scale))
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
    factor = torch.ones_like(widened(shift)) if scale is None else 1 + widened(scale)
    if bias is not None:
        shift = bias * factor if shift is None else bias * factor + shift
    weight = factor if weight is None else (widened(weight) + offset) * factor
    return weight, None if shift is None else shift.to(weight.dtype), 0.0
