"""Differentiable norms: an autograd.Function for eager calls, and custom ops for torch.compile."""

from typing import Any, Callable, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _norm_kernels as kernels
from ._norm_memory import HeldInput, is_invertible
from ._support import (
    HAS_CUSTOM_OPS,
    has_plain_storage,
    is_capturing,
    is_compiling,
    is_fx_tracing,
    is_jit_tracing,
    is_transforming,
)


def normalize(
    centered: bool,
    x: Tensor,
    shape: Sequence[int],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    dtype: torch.dtype,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm if `centered`, else RMSNorm, over trailing dimensions of `shape`, into `dtype`."""
    dims = len(shape)
    if dims == 0 or x.shape[-dims:] != tuple(shape):
        raise ValueError(
            f"normalized_shape {tuple(shape)} must be the last one or more dimensions of the"
            f" input, whose shape is {tuple(x.shape)}"
        )
    if x.layout is not torch.strided and not getattr(x, "is_nested", False):
        raise TypeError(f"the input must be dense, not {x.layout}; call to_dense() on it")

    if is_compiling():
        if HAS_CUSTOM_OPS:
            return _custom_op(centered, x, weight, bias, dims, eps, dtype)[0]
    elif type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not _is_observed():
        if not torch.is_grad_enabled():
            return kernels.forward(centered, x, weight, bias, dims, eps, dtype, False)[0]
        return _apply(x, weight, bias, (centered, dims, eps, dtype, memory_efficient))
    return _from_torch_ops(centered, x, weight, bias, dims, eps).to(dtype)


def _is_observed() -> bool:
    """Whether something follows torch's operations, and would miss those of a kernel."""
    has_tangents = forward_ad._current_level >= 0
    return bool(has_tangents or is_transforming() or is_jit_tracing() or is_fx_tracing())


def _from_torch_ops(
    centered: bool,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    dims: int,
    eps: float,
) -> Tensor:
    """For what must see torch's own operations: tracers, tensor subclasses, second derivatives."""
    axes = tuple(range(-dims, 0))
    y = x.to(kernels.statistics_dtype(x.dtype))
    if centered:
        y = y - y.mean(axes, keepdim=True)
    y = y * torch.rsqrt((y * y).mean(axes, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], options: Any
    ) -> Tensor:
        centered, dims, eps, dtype, from_output = options
        y, mean, rstd = kernels.forward(centered, x, weight, bias, dims, eps, dtype)
        held = None
        if from_output and (weight is not None or bias is not None):
            if not any(ctx.needs_input_grad) or (x.is_cuda and is_capturing()):
                from_output = False
            elif x.is_cuda:
                held = HeldInput(x, is_invertible(weight, bias, dtype))
            else:
                from_output = bool(is_invertible(weight, bias, dtype))
        ctx.save_for_backward(y if from_output else x, weight, bias, mean, rstd)
        ctx.state = (centered, dims, eps, x.dtype, from_output, held)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tuple[Optional[Tensor], ...]:
        saved, weight, bias, mean, rstd = ctx.saved_tensors
        centered, dims, _, dtype, from_output, held = ctx.state
        if torch.is_grad_enabled():
            if from_output:
                raise RuntimeError("second derivatives need memory_efficient=False")
            return _gradients_from_torch_ops(ctx, dy, saved, weight, bias)

        x = None if held is None else held.get()
        if x is not None:
            saved, from_output = x, False
        if not from_output and not has_plain_storage(dy):
            inputs = saved, weight, bias
            leaves = [None if it is None else it.detach().requires_grad_() for it in inputs]
            return _gradients_from_torch_ops(ctx, dy, *leaves)
        needs = ctx.needs_input_grad[1:]
        dx, dweight, dbias = kernels.backward(
            centered, dy, saved, mean, rstd, weight, bias, dims, dtype, from_output, needs
        )
        return dx, dweight, dbias, None


def _gradients_from_torch_ops(ctx: Any, dy: Tensor, *inputs: Any) -> Tuple[Optional[Tensor], ...]:
    centered, dims, eps = ctx.state[:3]
    x, weight, bias = inputs
    with torch.enable_grad():
        y = _from_torch_ops(centered, x, weight, bias, dims, eps).to(dy.dtype)
    wanted = [tensor for tensor, needs in zip(inputs, ctx.needs_input_grad) if needs]
    gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=torch.is_grad_enabled()))
    return tuple(next(gradients) if needs else None for needs in ctx.needs_input_grad)


# Function.apply is a Python wrapper for torch.func, which costs as much as the rest of a call.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Norm).apply


def _register_custom_ops() -> None:
    """A custom op cannot return None, so both ops leave out of their lists what does not exist."""

    @torch.library.custom_op("opkiln::norm", mutates_args=())
    def norm(
        centered: bool,
        x: Tensor,
        weight: Optional[Tensor],
        bias: Optional[Tensor],
        dims: int,
        eps: float,
        dtype: torch.dtype,
    ) -> List[Tensor]:
        y, mean, rstd = kernels.forward(centered, x, weight, bias, dims, eps, dtype)
        return [y, rstd, mean] if centered else [y, rstd]

    @torch.library.custom_op("opkiln::norm_backward", mutates_args=())
    def norm_backward(
        dy: Tensor,
        x: Tensor,
        weight: Optional[Tensor],
        bias: Optional[Tensor],
        dims: int,
        rstd: Tensor,
        mean: Optional[Tensor] = None,
    ) -> List[Tensor]:
        gradients = kernels.backward(
            mean is not None, dy, x, mean, rstd, weight, bias, dims, x.dtype
        )
        return [gradient for gradient in gradients if gradient is not None]

    @norm.register_fake
    def _(
        centered: bool, x: Tensor, weight: Any, bias: Any, dims: int, eps: float, dtype: Any
    ) -> List[Tensor]:
        statistics = [kernels.empty_statistics(x, dims) for _ in range(1 + centered)]
        return [x.new_empty(x.shape, dtype=dtype), *statistics]

    @norm_backward.register_fake
    def _(dy: Tensor, x: Tensor, weight: Any, bias: Any, *_: Any) -> List[Tensor]:
        return [like.new_empty(like.shape) for like in (x, weight, bias) if like is not None]

    def setup_context(ctx: Any, inputs: Any, output: List[Tensor]) -> None:
        _, x, weight, bias, ctx.dims, _, _ = inputs
        ctx.save_for_backward(x, weight, bias, *output[1:])

    def backward(ctx: Any, gradients: List[Tensor]) -> Tuple[Optional[Tensor], ...]:
        x, weight, bias, *statistics = ctx.saved_tensors
        results = iter(norm_backward(gradients[0], x, weight, bias, ctx.dims, *statistics))
        of_inputs = [None if tensor is None else next(results) for tensor in (x, weight, bias)]
        return (None, *of_inputs, None, None, None)

    norm.register_autograd(backward, setup_context=setup_context)


if HAS_CUSTOM_OPS:
    _register_custom_ops()
    _custom_op: Callable[..., List[Tensor]] = torch.ops.opkiln.norm
