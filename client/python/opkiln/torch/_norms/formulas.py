"""The norms in torch's operations, with the arguments and results of _norm_kernels."""

from typing import Any, List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from opkiln.torch._norms.kernels import statistics_dtype
from opkiln.torch._rows.op import Tensors, check_shape
from opkiln.torch._support import is_compiling

# The kernels' own limit for a divisor.
_MIN_DIVISOR = 1e-30
# torch's first rms_norm took no jagged tensors and no symbolic sizes.
_HAS_FULL_RMS_NORM = hasattr(F, "rms_norm") and not torch.__version__.startswith(("2.4.", "2.5."))


def output(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    shape: Any,
    eps: Any,
    dtype: Optional[torch.dtype],
) -> Tensor:
    """By torch's own function, for which subclasses, modes and exporters have their rules.

    That takes only one dtype, so a mix is widened. A graph of torch.fx does not know its dtypes.
    """
    tensors = [tensor for tensor in (x, weight, bias) if isinstance(tensor, (Tensor, Proxy))]
    is_symbolic = any(isinstance(tensor, Proxy) for tensor in tensors)
    if not is_symbolic and x.is_floating_point():
        dtypes = [dtype or x.dtype, *(tensor.dtype for tensor in tensors)]
        if any(other is not x.dtype for other in dtypes):
            dtype, wide = dtypes[0], _arithmetic_dtype(dtypes)
            x, weight, bias = _cast(x, wide), _cast(weight, wide), _cast(bias, wide)
    y = _in_one_dtype(centered, x, weight, bias, shape, eps)
    if dtype is None:
        return y
    return y.to(dtype) if is_symbolic or y.dtype is not dtype else y


def forward(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    eps: float,
    dtype: torch.dtype,
) -> List[Tensor]:
    y = output(centered, x, weight, bias, x.shape[-dims:], eps, dtype)
    _, *statistics = _normalized(centered, x.to(statistics_dtype(x.dtype)), dims, eps)
    return [y, *(statistic.flatten() for statistic in statistics)]


def backward(
    dy: Tensor,
    saved: Sequence[Any],
    wanted: Sequence[bool],
    centered: bool,
    dims: int,
    eps: float,
    dtype: torch.dtype,
    input_dtype: Optional[torch.dtype] = None,
) -> Tensors:
    """Written out, since a nested call of autograd would run the user's hooks a second time."""
    rows, weight, bias, rstd = saved[:4]
    wide = _arithmetic_dtype([it.dtype for it in (dy, *saved) if it is not None])
    dy, axes = dy.to(wide), tuple(range(-dims, 0))
    if input_dtype is None:
        # Not from the saved statistics, which a second derivative would take for constants.
        normalized, rstd, *_ = _normalized(centered, rows.to(wide), dims, eps)
    else:
        normalized = _undo_affine(rows.to(wide), weight, bias)
        rstd = rstd.reshape(*rows.shape[:-dims], *[1] * dims)

    dx = dweight = dbias = None
    if wanted[0]:
        scaled = dy if weight is None else dy * weight
        dx = scaled - normalized * (scaled * normalized).mean(axes, keepdim=True)
        dx = dx - scaled.mean(axes, keepdim=True) if centered else dx
        dx = (dx * rstd).to(input_dtype or rows.dtype)
    if weight is not None and wanted[1]:
        dweight = (dy * normalized).sum_to_size(weight.shape).to(weight.dtype)
    if bias is not None and wanted[2]:
        dbias = dy.sum_to_size(bias.shape).to(bias.dtype)
    return dx, dweight, dbias


def _arithmetic_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Some stand-ins for a parameter have no `to`. A complex one must not lose its other half."""
    differs = isinstance(tensor, Tensor) and tensor.dtype is not dtype
    return tensor.to(dtype) if differs and tensor.dtype.is_floating_point else tensor


def _normalized(centered: bool, x: Tensor, dims: int, eps: float) -> Tuple[Tensor, ...]:
    """Returns the normalised rows, rstd and, if `centered`, the mean."""
    axes = tuple(range(-dims, 0))
    means = [x.mean(axes, keepdim=True)] if centered else []
    if centered:
        # The second step takes out the rounding error of the first.
        x = x - means[0]
        x = x - x.mean(axes, keepdim=True)
    rstd = torch.rsqrt((x * x).mean(axes, keepdim=True) + eps)
    return (x * rstd, rstd, *means)


def _undo_affine(y: Tensor, weight: Optional[Tensor], bias: Optional[Tensor]) -> Tensor:
    y = y if bias is None else y - bias
    if weight is None:
        return y
    weight = weight.to(y.dtype)
    return y * weight.reciprocal().masked_fill(weight.abs() < _MIN_DIVISOR, 0)


def _in_one_dtype(
    centered: bool, x: Tensor, weight: Any, bias: Any, shape: Any, eps: Any
) -> Tensor:
    # torch.compile cannot trace the forward-mode derivative of torch's layer_norm.
    if centered and not (forward_ad._current_level >= 0 and is_compiling()):
        return F.layer_norm(x, shape, weight, bias, eps)
    # On the CPU, torch's rms_norm fails for rows that are split among ranks.
    if not centered and _HAS_FULL_RMS_NORM and not _has_split_rows(x, shape):
        return F.rms_norm(x, shape, weight, eps)
    if isinstance(x, Proxy):
        # The product is at least float32, whatever the dtype turns out to be.
        dims, wide = len(shape), x * x.new_ones(1, dtype=torch.float32)
    else:
        dims, wide = check_shape(x, shape), x.to(torch.promote_types(x.dtype, torch.float32))
    y = _normalized(centered, wide, dims, 2.0**-23 if eps is None else eps)[0]
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _has_split_rows(x: Any, shape: Any) -> bool:
    placements = x.placements if type(x).__name__ == "DTensor" else ()
    return any(it.is_shard() and it.dim >= x.dim() - len(shape) for it in placements)
