"""The norms' passes as calls of the layer_norm and rms_norm ops.

Throughout, `centered` means LayerNorm, a row is the last `dims` dimensions, and `dtype` is y's.
"""

from typing import List, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._rows.op import Tensors, as_torch_raises, contiguous
from opkiln.torch._support import built_in


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def new_statistics(centered: bool, x: Tensor, dims: int) -> List[Tensor]:
    """Room for rstd and, if `centered`, the mean."""
    rstd = x.new_empty(x.shape[:-dims].numel(), dtype=statistics_dtype(x.dtype))
    return [rstd, torch.empty_like(rstd)] if centered else [rstd]


def _like(tensor: Tensor, dtype: Optional[torch.dtype]) -> Tensor:
    """torch takes half as long again to read a call that has the keyword."""
    if dtype is None or dtype is tensor.dtype:
        return torch.empty_like(tensor)
    return torch.empty_like(tensor, dtype=dtype)


def output(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    eps: float,
    dtype: Optional[torch.dtype],
    rstd: Optional[Tensor] = None,
    mean: Optional[Tensor] = None,
) -> Tensor:
    """Returns y, by default in x's dtype, and fills in the statistics that are given."""
    x, weight, bias = contiguous(x, weight, bias)
    y = _like(x, dtype)
    try:
        if centered:
            built_in("layer_norm").forward(x, y, weight, bias, mean, rstd, eps, dims)
        else:
            built_in("rms_norm").forward(x, y, weight, rstd, eps, dims)
    except (TypeError, ValueError) as error:
        raise as_torch_raises(error) from None
    return y


def forward(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    eps: float,
    dtype: torch.dtype,
) -> List[Tensor]:
    """Returns y, rstd and, if `centered`, the mean. The last two have one dimension."""
    statistics = new_statistics(centered, x, dims)
    return [output(centered, x, weight, bias, dims, eps, dtype, *statistics), *statistics]


def backward(
    dy: Tensor,
    saved: Tensors,
    wanted: Sequence[bool],
    centered: bool,
    dims: int,
    eps: float,
    dtype: torch.dtype,
    input_dtype: Optional[torch.dtype] = None,
) -> Tensors:
    """`saved` is x, weight, bias and the statistics. With `input_dtype`, y is in place of x."""
    dy, rows, weight, bias, rstd, *mean = contiguous(dy, *saved)
    from_output = input_dtype is not None
    dx = _like(rows, input_dtype)
    dweight = torch.empty_like(weight) if weight is not None and wanted[1] else None
    dbias = torch.empty_like(bias) if bias is not None and wanted[2] else None
    try:
        if centered:
            built_in("layer_norm").backward(
                dy, rows, *mean, rstd, dx, weight, bias, dweight, dbias, dims, from_output
            )
        else:
            built_in("rms_norm").backward(dy, rows, rstd, dx, weight, dweight, dims, from_output)
    except (TypeError, ValueError) as error:
        raise as_torch_raises(error) from None
    return dx if wanted[0] else None, dweight, dbias
