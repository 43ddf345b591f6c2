"""The one op behind all the norms' functions and modules."""

from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms import formulas, kernels
from opkiln.torch._norms.from_output import HeldInput, is_invertible
from opkiln.torch._rows.calls import Call, prepared
from opkiln.torch._rows.op import Backward, Options, RowOp, Tensors, WrongTypeError, check_shape
from opkiln.torch._rows.routes import CUSTOM_OP, KERNEL, TORCH, route_for
from opkiln.torch._support import is_capturing

_TENSORS = "Tensor x", "Tensor? residual", "Tensor? weight", "Tensor? bias"
_OPTIONS = (
    *("bool centered", "SymInt dims", "float eps", "ScalarType dtype", "ScalarType input_dtype"),
    *("float offset", "bool sampled"),
)


class _Norm(RowOp):
    """With a residual, the sum is a second output, and is saved in place of x."""

    def outputs(self, tensors: Tensors, results: Sequence[Tensor]) -> Any:
        return results[0] if tensors[1] is None else (results[0], results[1])

    def save(self, ctx: Any, options: Options, tensors: Any, results: Sequence[Tensor]) -> None:
        x, residual, weight, bias = tensors
        ctx.options, ctx.has_residual = options, residual is not None
        if residual is None:
            ctx.save_for_backward(x, weight, bias, *results[1:])
        else:
            ctx.shares_gradient = residual.dtype is x.dtype
            ctx.save_for_backward(results[1], weight, bias, *results[2:])

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        saved = dys[1] if ctx.has_residual else None, *ctx.saved_tensors
        if not (ctx.has_residual and ctx.shares_gradient):
            return run(ctx.options, dys[0], saved, wanted)
        dx, _, *rest = run(ctx.options, dys[0], saved, [True, False, *wanted[2:]])
        return [dx if wanted[0] else None, dx if wanted[1] else None, *rest]


class _NormFromOutput(_Norm):
    """The memory-efficient norm, which takes no residual."""

    def save(self, ctx: Any, options: Options, tensors: Any, results: Sequence[Tensor]) -> None:
        x, _, weight, bias = tensors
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
        super().save(ctx, options, (rows, None, weight, bias), results)

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        if ctx.from_output and torch.is_grad_enabled():
            raise RuntimeError("second derivatives need memory_efficient=False")
        rows, *rest = ctx.saved_tensors
        x = None if ctx.held is None else ctx.held.get()
        saved = None, rows if x is None else x, *rest
        return run(ctx.options, dys[0], saved, wanted, ctx.from_output and x is None)


NORM = _Norm(_TENSORS, _OPTIONS, kernels, formulas)
NORM_FROM_OUTPUT = _NormFromOutput(_TENSORS, _OPTIONS, kernels, formulas)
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
) -> Any:
    """LayerNorm if `centered`, else RMSNorm, over the trailing dimensions `shape`.

    `dtype` is the output's, or None for the one that torch would choose.
    """
    route = route_for((x, weight, bias))
    # The ops take no negative eps, but torch does.
    if route is TORCH or eps < 0:
        try:
            return formulas.output(centered, x, weight, bias, shape, eps, dtype)
        except RuntimeError:
            _explain_failure(x, shape)
            raise

    if route is KERNEL:
        return _without_gradient(centered, x, shape, weight, bias, eps, dtype)
    options = _options(centered, x, shape, eps, dtype)
    op = NORM_FROM_OUTPUT if memory_efficient and route is not CUSTOM_OP else NORM
    return op.run(route, options, (x, None, weight, bias))


def _options(centered: bool, x: Tensor, shape: Sequence[int], eps: Any, dtype: Any) -> Options:
    own = x.dtype
    return centered, check_shape(x, shape), eps, dtype or own, own, 0.0, False


@prepared
def _without_gradient(
    centered: bool, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: Any, dtype: Any
) -> Call:
    options = _options(centered, x, shape, eps, dtype)
    call = kernels.describe_forward(options, (x, None, weight, bias), with_statistics=False)
    return call._replace(results=call.results[0])


def _explain_failure(x: Any, shape: Sequence[int]) -> None:
    """Raises a plainer error than torch's, if the input is the cause."""
    if not isinstance(x, Tensor) or getattr(x, "is_nested", False):
        return
    if x.layout is not torch.strided:
        raise WrongTypeError(f"the input must be dense, not {x.layout}; call to_dense() on it")
    if not x.is_floating_point() and not x.is_complex():
        raise WrongTypeError(f"x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    check_shape(x, shape)
