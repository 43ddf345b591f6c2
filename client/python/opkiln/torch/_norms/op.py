"""The one op behind all the norms' functions and modules."""

from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms import formulas, kernels
from opkiln.torch._norms.autocast import may_autocast
from opkiln.torch._norms.from_output import HeldInput
from opkiln.torch._rows.calls import Call, prepared
from opkiln.torch._rows.op import Backward, Options, RowOp, Tensors, WrongTypeError, check_shape
from opkiln.torch._rows.routes import CUSTOM_OP, KERNEL, TORCH, route_for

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
        y, held, has_parameters = results[0], None, weight is not None or bias is not None
        # Under autocast the output is twice as large, and the next layer keeps a narrow copy.
        from_output = not (may_autocast() and y.element_size() > x.element_size())
        # A capture works from the input, and its warm-up has loaded that kernel only if aligned.
        if has_parameters and x.is_cuda and x.data_ptr() % 16:
            from_output = False
        if has_parameters and from_output:
            held = HeldInput(options, x, weight, bias)
            # An answer that a GPU gives in time must not change what a checkpoint's two runs save.
            if not held.has_asked_gpu:
                from_output, held = bool(held.is_invertible), None
        ctx.options, ctx.from_output, ctx.held = options, from_output, held
        ctx.save_for_backward(y if from_output else x, weight, bias, *results[1:])

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        from_output, x = ctx.from_output, None
        if from_output and torch.is_grad_enabled():
            raise RuntimeError("second derivatives need memory_efficient=False")
        rows, *rest = ctx.saved_tensors
        if ctx.held is not None:
            rows, from_output, x = ctx.held.choose(rows)
        return run(ctx.options, dys[0], (None, rows, *rest), wanted, from_output, x)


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
