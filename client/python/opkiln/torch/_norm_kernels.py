"""The layer_norm and rms_norm ops on torch tensors, without autograd.

Throughout, `centered` means LayerNorm, and a row is the last `dims` dimensions.
"""

from typing import Any, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ._support import built_in


def _contiguous(tensor: Optional[Tensor]) -> Optional[Tensor]:
    return None if tensor is None else tensor.contiguous()


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def empty_statistics(x: Tensor, dims: int) -> Tensor:
    """One element for each row of x, in one dimension."""
    rows = 1
    for size in x.shape[:-dims]:
        rows *= size
    return x.new_empty(rows, dtype=statistics_dtype(x.dtype))


def forward(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    eps: float,
    dtype: torch.dtype,
    statistics: bool = True,
) -> Tuple[Tensor, Any, Any]:
    """Returns y in `dtype`, mean and rstd. What is not computed is None."""
    x = x.contiguous()
    y = torch.empty_like(x, dtype=dtype)
    mean = rstd = None
    if statistics:
        rstd = empty_statistics(x, dims)
        mean = torch.empty_like(rstd) if centered else None
    weight, bias = _contiguous(weight), _contiguous(bias)
    if centered:
        built_in("layer_norm").forward(x, y, weight, bias, mean, rstd, eps, dims)
    else:
        built_in("rms_norm").forward(x, y, weight, rstd, eps, dims)
    return y, mean, rstd


def backward(
    centered: bool,
    dy: Tensor,
    saved: Tensor,
    mean: Optional[Tensor],
    rstd: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    dtype: torch.dtype,
    from_output: bool = False,
    wanted: Sequence[bool] = (True, True),
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    """Returns dx in `dtype`, and the gradients of weight and bias if they exist and are wanted.

    `saved` is forward's x, or with `from_output` its y.
    """
    dy, saved = dy.contiguous(), saved.contiguous()
    weight, bias = _contiguous(weight), _contiguous(bias)
    dx = torch.empty_like(saved, dtype=dtype)
    dweight = torch.empty_like(weight) if weight is not None and wanted[0] else None
    dbias = torch.empty_like(bias) if bias is not None and wanted[1] else None
    if centered:
        op = built_in("layer_norm")
        op.backward(dy, saved, mean, rstd, dx, weight, bias, dweight, dbias, dims, from_output)
    else:
        built_in("rms_norm").backward(dy, saved, rstd, dx, weight, dweight, dims, from_output)
    return dx, dweight, dbias
