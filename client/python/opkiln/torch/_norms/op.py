"""The one op behind all the norms' functions and modules."""

import functools
from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms import formulas, kernels
from opkiln.torch._norms.from_output import HeldInput, is_invertible
from opkiln.torch._rows.op import Backward, RowOp, Tensors, WrongTypeError, check_shape
from opkiln.torch._rows.routes import CUSTOM_OP, KERNEL, TORCH, route_for
from opkiln.torch._support import is_capturing

_PARAMETERS = (
    *("Tensor x", "Tensor? residual", "Tensor? weight", "Tensor? bias"),
    *("bool centered", "SymInt dims", "float eps", "ScalarType dtype", "ScalarType input_dtype"),
    *("float offset", "bool sampled"),
)


class _Norm(RowOp):
    """With a residual, the sum is a second output, and is saved in place of x."""

    def outputs(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> Any:
        return results[0] if arguments[1] is None else (results[0], results[1])

    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        x, residual, weight, bias, *ctx.options = arguments
        ctx.has_residual = residual is not None
        ctx.shares_gradient = ctx.has_residual and residual.dtype is x.dtype
        rows, *statistics = results[1:] if ctx.has_residual else (x, *results[1:])
        ctx.save_for_backward(rows, weight, bias, *statistics)

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        saved = dys[1] if ctx.has_residual else None, *ctx.saved_tensors
        if not ctx.shares_gradient:
            return run(dys[0], saved, wanted, *ctx.options)
        dx, _, *rest = run(dys[0], saved, [True, False, *wanted[2:]], *ctx.options)
        return [dx if wanted[0] else None, dx if wanted[1] else None, *rest]


class _NormFromOutput(_Norm):
    """The memory-efficient norm, which takes no residual."""

    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        x, _, weight, bias, *options = arguments
        ctx.from_output, ctx.held = True, None
        if weight is not None or bias is not None:
            if not x.is_cuda:
                ctx.from_output = bool(is_invertible(weight, bias, results[0].dtype))
            # A graph cannot wait for the answer, so it works from the input. A call from the output
            # has loaded the kernel for that, but only the one for an aligned input.
            elif is_capturing() or x.data_ptr() % 16:
                ctx.from_output = False
            else:
                ctx.held = HeldInput(x, is_invertible(weight, bias, results[0].dtype))
        rows = results[0] if ctx.from_output else x
        super().save(ctx, (rows, None, weight, bias, *options), results)

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        if ctx.from_output and torch.is_grad_enabled():
            raise RuntimeError("second derivatives need memory_efficient=False")
        rows, *rest = ctx.saved_tensors
        x = None if ctx.held is None else ctx.held.get()
        run = functools.partial(run, from_output=ctx.from_output and x is None)
        return run(dys[0], (None, rows if x is None else x, *rest), wanted, *ctx.options)


NORM = _Norm(_PARAMETERS, kernels, formulas)
NORM_FROM_OUTPUT = _NormFromOutput(_PARAMETERS, kernels, formulas)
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
        return kernels.forward(
            x, None, weight, bias, centered, dims, eps, dtype, None, 0.0, False, False
        )[0]
    op = NORM_FROM_OUTPUT if memory_efficient and route is not CUSTOM_OP else NORM
    options = centered, dims, eps, dtype or x.dtype, x.dtype, 0.0, False
    y: Tensor = op.run(route, x, None, weight, bias, *options)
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
