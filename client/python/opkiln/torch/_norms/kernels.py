"""The norms' passes as calls of the layer_norm and rms_norm ops.

`centered` means LayerNorm, a row is the last `dims` dimensions, and `dtype` is y's. `offset` is
added to the weight. With `sampled`, the weight and the bias have one more dimension in front, and
the rows are that many runs.
"""

from typing import Any, Sequence

import torch

from opkiln.torch._rows.calls import Call, contiguous, empty, prepared
from opkiln.torch._rows.op import Options
from opkiln.torch._support import built_in


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def count_samples(weight: Any, bias: Any) -> Any:
    return (bias if weight is None else weight).shape[0]


def describe_forward(options: Options, tensors: Any, with_statistics: bool = True) -> Call:
    """Gives y, any x + residual in the residual's dtype, rstd and, if `centered`, the mean."""
    centered, dims, eps, dtype, _, offset, sampled = options
    x, residual, weight, bias = tensors
    y, total = empty(x, dtype), None if residual is None else empty(residual)
    wide, rows = statistics_dtype((x if residual is None else residual).dtype), x.shape[:-dims]
    rstd = empty(x, wide, [rows.numel()]) if with_statistics else None
    mean = empty(x, wide, [rows.numel()]) if with_statistics and centered else None
    results = [it for it in (y, total, rstd, mean) if it is not None]
    samples = count_samples(weight, bias) if sampled else 0
    x, residual, weight, bias = contiguous(*tensors)
    rest = rstd, eps, dims, residual, total, offset, samples
    if centered:
        return Call(built_in("layer_norm").forward, (x, y, weight, bias, mean, *rest), results)
    return Call(built_in("rms_norm").forward, (x, y, weight, *rest, bias), results)


def _describe_backward(
    options: Options,
    dy: Any,
    saved: Any,
    wanted: Sequence[bool],
    from_output: bool = False,
    x: Any = None,
) -> Call:
    """`saved` is the sum's gradient, what was normalised (or y), weight, bias and statistics.

    With `from_output` the parameters must be invertible, unless a GPU has `x` to fall back on.
    """
    centered, dims, _, _, input_dtype, offset, sampled = options
    dx = empty(saved[1], input_dtype)
    dresidual, dweight, dbias = (empty(saved[it]) if wanted[it] else None for it in (1, 2, 3))
    results = [dx if wanted[0] else None, dresidual, dweight, dbias]
    samples = count_samples(*saved[2:4]) if sampled else 0
    dy, x, dtotal, rows, weight, bias, rstd, *mean = contiguous(dy, x, *saved)
    rest, is_checked = (dims, from_output, dtotal, dresidual, offset, samples), True
    if centered:
        arguments = dy, rows, *mean, rstd, dx, weight, bias, dweight, dbias, *rest, is_checked, x
        return Call(built_in("layer_norm").backward, arguments, results)
    arguments = dy, rows, rstd, dx, weight, dweight, *rest, dbias, is_checked, x
    return Call(built_in("rms_norm").backward, arguments, results)


forward, backward = prepared(describe_forward), prepared(_describe_backward)
