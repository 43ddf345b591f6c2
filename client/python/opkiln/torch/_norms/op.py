"""The one call behind all the norms' functions and modules."""

from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms import formulas, kernels
from opkiln.torch._norms.from_output import NormFromOutput
from opkiln.torch._rows.op import RowOp, WrongTypeError, check_shape
from opkiln.torch._rows.routes import CUSTOM_OP, KERNEL, TORCH, route_for

_PARAMETERS = (
    "bool centered",
    "Tensor x",
    "Tensor? weight",
    "Tensor? bias",
    "SymInt dims",
    "float eps",
    "ScalarType dtype",
)

NORM = RowOp(_PARAMETERS, kernels, formulas)
NORM_FROM_OUTPUT = NormFromOutput(_PARAMETERS, kernels, formulas)
NORM.define_custom_op("norm")


def normalize(
    centered: bool,
    x: Tensor,
    shape: Sequence[int],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: Any,
    dtype: Optional[torch.dtype],
    memory_efficient: bool,
) -> Tensor:
    """LayerNorm if `centered`, else RMSNorm, over the trailing dimensions `shape`.

    `dtype` is the output's, or None for the one that torch would choose.
    """
    route = route_for(x, weight, bias)
    # The ops take no negative eps, but torch does.
    if route is TORCH or eps < 0:
        try:
            return formulas.output(centered, x, weight, bias, shape, eps, dtype)
        except RuntimeError:
            _explain_failure(x, shape)
            raise

    dims = check_shape(x, shape)
    if route is KERNEL:
        return kernels.output(centered, x, weight, bias, dims, eps, dtype)
    op = NORM_FROM_OUTPUT if memory_efficient and route is not CUSTOM_OP else NORM
    y: Tensor = op.run(route, centered, x, weight, bias, dims, eps, dtype or x.dtype)
    return y


def _explain_failure(x: Any, shape: Sequence[int]) -> None:
    """Raises a plainer error than torch's, if the input is the cause."""
    if not isinstance(x, Tensor) or getattr(x, "is_nested", False):
        return
    if x.layout is not torch.strided:
        raise WrongTypeError(f"the input must be dense, not {x.layout}; call to_dense() on it")
    if not x.is_floating_point() and not x.is_complex():
        raise WrongTypeError(f"x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    check_shape(x, shape)
