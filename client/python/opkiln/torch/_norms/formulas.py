"""The norms in torch's operations, with the arguments and results of kernels.py."""

from typing import Any, List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from opkiln.torch._norms.kernels import count_samples, statistics_dtype
from opkiln.torch._rows.op import Options, Tensors, check_shape
from opkiln.torch._support import is_compiling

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


def widened(tensor: Tensor) -> Tensor:
    """At least float32, also in a graph of torch.fx, which knows no dtypes."""
    if isinstance(tensor, Tensor):
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor * tensor.new_ones(1, dtype=torch.float32)


def wide_output(
    centered: bool, x: Tensor, weight: Any, bias: Any, shape: Any, eps: Any, offset: float
) -> Tensor:
    """For what torch's functions do not take. It is in float32 or wider."""
    y = output(centered, widened(x), None, None, shape, eps, None)
    y = y if weight is None else y * (widened(weight) + offset)
    return y if bias is None else y + bias


def forward(options: Options, tensors: Any) -> List[Tensor]:
    x, residual, weight, bias = tensors
    centered, dims, eps, dtype, _, offset, sampled = options
    total, shape = x if residual is None else (x + residual).to(residual.dtype), x.shape[-dims:]
    if offset or sampled or (bias is not None and not centered):
        rows, weight, bias = _by_sample(sampled, dims, [total], weight, bias)
        y = wide_output(centered, rows, weight, bias, shape, eps, offset).reshape(x.shape).to(dtype)
    else:
        y = output(centered, total, weight, bias, shape, eps, dtype)
    _, *statistics = _normalized(centered, total.to(statistics_dtype(total.dtype)), dims, eps)
    return [y, *([] if residual is None else [total]), *(it.flatten() for it in statistics)]


def backward(
    options: Options,
    dy: Tensor,
    saved: Any,
    wanted: Sequence[bool],
    from_output: bool = False,
    input: Any = None,
) -> Tensors:
    """Written out, since a nested call of autograd would run the user's hooks a second time."""
    centered, dims, eps, _, input_dtype, offset, sampled = options
    dtotal, rows, weight, bias, rstd = saved[:5]
    rows, from_output = (rows, from_output) if input is None else (input, False)
    wide = _arithmetic_dtype([it.dtype for it in (dy, *saved) if it is not None])
    dy, x, factor, term = _by_sample(sampled, dims, [dy.to(wide), rows.to(wide)], weight, bias)
    factor = None if factor is None else factor.to(wide) + offset
    if from_output:
        normalized = x if term is None else x - term
        normalized = normalized if factor is None else normalized / factor
        rstd = rstd.reshape(*rows.shape[:-dims], *[1] * dims)
    else:
        # Not from the saved statistics, which a second derivative would take for constants.
        normalized, rstd, *_ = _normalized(centered, x, dims, eps)

    scaled, axes = dy if factor is None else dy * factor, tuple(range(-dims, 0))
    dx = scaled - normalized * (scaled * normalized).mean(axes, keepdim=True)
    dx = ((dx - scaled.mean(axes, keepdim=True) if centered else dx) * rstd).reshape(rows.shape)
    dx = dx if dtotal is None else dx + dtotal

    def summed(terms: Tensor, broadcast: Any, parameter: Tensor) -> Tensor:
        return terms.sum_to_size(broadcast.shape).reshape(parameter.shape).to(parameter.dtype)

    return (
        dx.to(input_dtype) if wanted[0] else None,
        dx.to(rows.dtype) if wanted[1] else None,
        summed(dy * normalized, factor, weight) if wanted[2] else None,
        summed(dy, term, bias) if wanted[3] else None,
    )


def _by_sample(sampled: bool, dims: int, rows: Sequence[Tensor], *parameters: Any) -> List[Any]:
    """The same tensors, in shapes in which the parameters broadcast to the rows."""
    if not sampled:
        return [*rows, *parameters]
    samples, shape = count_samples(*parameters), rows[0].shape[-dims:]
    runs = [it.reshape(samples, it.shape[:-dims].numel() // samples, *shape) for it in rows]
    return [*runs, *(None if it is None else it.unsqueeze(1) for it in parameters)]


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


def _in_one_dtype(
    centered: bool, x: Tensor, weight: Any, bias: Any, shape: Any, eps: Any
) -> Tensor:
    # torch.compile cannot trace the forward-mode derivative of torch's layer_norm.
    if centered and not (forward_ad._current_level >= 0 and is_compiling()):
        return F.layer_norm(x, shape, weight, bias, eps)
    # On the CPU, torch's rms_norm fails for rows that are split among ranks.
    if not centered and _HAS_FULL_RMS_NORM and not _has_split_rows(x, shape):
        return F.rms_norm(x, shape, weight, eps)
    dims = len(shape) if isinstance(x, Proxy) else check_shape(x, shape)
    y = _normalized(centered, widened(x), dims, 2.0**-23 if eps is None else eps)[0]
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _has_split_rows(x: Any, shape: Any) -> bool:
    placements = x.placements if type(x).__name__ == "DTensor" else ()
    return any(it.is_shard() and it.dim >= x.dim() - len(shape) for it in placements)
