"""The passes of a norm with a residual, a weight offset or parameters for each sample.

The arguments are those of _norm_kernels. With `sampled`, the weight and the bias have one more
dimension in front, and the rows are that many runs. The second output is x + residual, in the
residual's dtype, and is empty without one.
"""

from typing import Any, List, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms import formulas
from opkiln.torch._norms.kernels import new_statistics, statistics_dtype
from opkiln.torch._rows.op import Tensors, as_torch_raises, contiguous
from opkiln.torch._support import built_in

PARAMETERS = (
    "Tensor x",
    "Tensor? residual",
    "Tensor? weight",
    "Tensor? bias",
    "bool centered",
    "SymInt dims",
    "float eps",
    "float offset",
    "bool sampled",
    "ScalarType dtype",
    "ScalarType input_dtype",
)


def _count_samples(sampled: bool, weight: Optional[Tensor], bias: Optional[Tensor]) -> int:
    either = bias if weight is None else weight
    return either.shape[0] if sampled and either is not None else 0


class Kernels:
    @staticmethod
    def forward(x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> List[Tensor]:
        centered, dims, eps, offset, sampled, dtype, _ = options
        x, residual, weight, bias = contiguous(x, residual, weight, bias)
        y = torch.empty_like(x, dtype=dtype)
        total = None if residual is None else torch.empty_like(residual)
        rstd, *mean = new_statistics(centered, x if total is None else total, dims)
        more = residual, total, offset, _count_samples(sampled, weight, bias)
        try:
            if centered:
                built_in("layer_norm").forward(x, y, weight, bias, *mean, rstd, eps, dims, *more)
            else:
                built_in("rms_norm").forward(x, y, weight, rstd, eps, dims, *more, bias)
        except (TypeError, ValueError) as error:
            raise as_torch_raises(error) from None
        return [y, x.new_empty(0) if total is None else total, rstd, *mean]

    @staticmethod
    def backward(
        dy: Tensor, dtotal: Tensor, saved: Tensors, wanted: Sequence[bool], *options: Any
    ) -> Tensors:
        """`saved` is what was normalised, the weight, the bias and the statistics."""
        centered, dims, _, offset, sampled, _, input_dtype = options
        dy, dtotal, rows, weight, bias, rstd, *mean = contiguous(dy, dtotal, *saved)
        dx = torch.empty_like(rows, dtype=input_dtype)
        dresidual, dweight, dbias = (
            torch.empty_like(like) if flag else None
            for flag, like in zip(wanted[1:], (rows, weight, bias))
        )
        has_total = dtotal.shape == rows.shape
        more = (
            dtotal if has_total else None,
            dresidual,
            offset,
            _count_samples(sampled, weight, bias),
        )
        try:
            if centered:
                parameters = weight, None, dweight, dbias
                built_in("layer_norm").backward(
                    dy, rows, *mean, rstd, dx, *parameters, dims, False, *more
                )
            else:
                built_in("rms_norm").backward(
                    dy, rows, rstd, dx, weight, dweight, dims, False, *more, dbias
                )
        except (TypeError, ValueError) as error:
            raise as_torch_raises(error) from None
        return dx if wanted[0] else None, dresidual, dweight, dbias


def _by_sample(sampled: bool, dims: int, rows: Sequence[Tensor], *parameters: Any) -> List[Any]:
    """The same tensors, in shapes in which the parameters broadcast to the rows."""
    if not sampled:
        return [*rows, *parameters]
    samples, shape = _count_samples(sampled, *parameters), rows[0].shape[-dims:]
    runs = [it.reshape(samples, it.shape[:-dims].numel() // samples, *shape) for it in rows]
    return [*runs, *(None if it is None else it.unsqueeze(1) for it in parameters)]


class Formulas:
    @staticmethod
    def forward(x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> List[Tensor]:
        centered, dims, eps, offset, sampled, dtype, _ = options
        total = x if residual is None else (x + residual).to(residual.dtype)
        wide = statistics_dtype(total.dtype)
        y, *statistics = formulas.forward(centered, total.to(wide), None, None, dims, eps, wide)
        y, weight, bias = _by_sample(sampled, dims, [y], weight, bias)
        y = (
            y
            if weight is None
            else y * (weight.to(torch.promote_types(weight.dtype, wide)) + offset)
        )
        y = (y if bias is None else y + bias).reshape(x.shape).to(dtype)
        return [y, x.new_empty(0) if residual is None else total, *statistics]

    @staticmethod
    def backward(
        dy: Tensor, dtotal: Tensor, saved: Any, wanted: Sequence[bool], *options: Any
    ) -> Tensors:
        centered, dims, eps, offset, sampled, dtype, input_dtype = options
        rows, weight, bias, rstd = saved[:4]
        dy, x, factor, term = _by_sample(sampled, dims, [dy, rows.to(rstd.dtype)], weight, bias)
        if factor is not None:
            factor = factor.to(torch.promote_types(factor.dtype, x.dtype)) + offset
        dx: Any
        dx, *of_parameters = formulas.backward(
            dy, (x, factor, term, rstd), [True, *wanted[2:]], centered, dims, eps, dtype
        )
        dx = dx.reshape(rows.shape)
        dx = dx + dtotal if dtotal.shape == rows.shape else dx
        return [
            dx.to(input_dtype) if wanted[0] else None,
            dx.to(rows.dtype) if wanted[1] else None,
            *(
                None if gradient is None else gradient.reshape(like.shape).to(like.dtype)
                for gradient, like in zip(of_parameters, (weight, bias))
            ),
        ]
