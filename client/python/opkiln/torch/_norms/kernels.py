"""The norms' passes as calls of the layer_norm and rms_norm ops.

`centered` means LayerNorm, a row is the last `dims` dimensions, and `dtype` is y's. `offset` is
added to the weight. With `sampled`, the weight and the bias have one more dimension in front, and
the rows are that many runs.
"""

from typing import Any, List, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._rows.op import Tensors, as_torch_raises, contiguous
from opkiln.torch._support import built_in


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def count_samples(weight: Any, bias: Any) -> Any:
    return (bias if weight is None else weight).shape[0]


def _like(tensor: Tensor, dtype: Optional[torch.dtype]) -> Tensor:
    """torch takes half as long again to read a call that has the keyword."""
    if dtype is None or dtype is tensor.dtype:
        return torch.empty_like(tensor)
    return torch.empty_like(tensor, dtype=dtype)


def forward(
    x: Tensor,
    residual: Optional[Tensor],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    centered: bool,
    dims: int,
    eps: float,
    dtype: Optional[torch.dtype],
    _input_dtype: Optional[torch.dtype],
    offset: float,
    sampled: bool,
    with_statistics: bool = True,
) -> List[Tensor]:
    """Gives y, any x + residual in the residual's dtype, rstd and, if `centered`, the mean."""
    x = x.contiguous()
    weight = None if weight is None else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    y = _like(x, dtype)
    results = [y]
    total = rstd = mean = None
    if residual is not None:
        residual = residual.contiguous()
        results.append(total := torch.empty_like(residual))
    if with_statistics:
        wide = statistics_dtype((x if total is None else total).dtype)
        results.append(rstd := x.new_empty(x.shape[:-dims].numel(), dtype=wide))
        if centered:
            results.append(mean := torch.empty_like(rstd))
    samples = count_samples(weight, bias) if sampled else 0
    try:
        if centered:
            built_in("layer_norm").forward(
                x, y, weight, bias, mean, rstd, eps, dims, residual, total, offset, samples
            )
        else:
            built_in("rms_norm").forward(
                x, y, weight, rstd, eps, dims, residual, total, offset, samples, bias
            )
    except (TypeError, ValueError) as error:
        raise as_torch_raises(error) from None
    return results


def backward(
    dy: Tensor, saved: Tensors, wanted: Sequence[bool], *options: Any, from_output: bool = False
) -> Tensors:
    """`saved` is the sum's gradient, what was normalised (or y), weight, bias and statistics."""
    centered, dims, _, _, input_dtype, offset, sampled = options
    dy, dtotal, rows, weight, bias, rstd, *mean = contiguous(dy, *saved)
    dx = _like(rows, input_dtype)
    dresidual = torch.empty_like(rows) if wanted[1] else None
    dweight = torch.empty_like(weight) if wanted[2] else None
    dbias = torch.empty_like(bias) if wanted[3] else None
    samples = count_samples(weight, bias) if sampled else 0
    rest = dims, from_output, dtotal, dresidual, offset, samples
    try:
        if centered:
            parameters = weight, bias, dweight, dbias
            built_in("layer_norm").backward(dy, rows, *mean, rstd, dx, *parameters, *rest)
        else:
            built_in("rms_norm").backward(dy, rows, rstd, dx, weight, dweight, *rest, dbias)
    except (TypeError, ValueError) as error:
        raise as_torch_raises(error) from None
    return dx if wanted[0] else None, dresidual, dweight, dbias
