"""Joins the arithmetic of an op on rows to autograd and to torch.compile."""

from typing import Any, Callable, Iterable, List, Optional, Protocol, Sequence, Tuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opkiln.torch._rows.routes import (
    CUSTOM_OP,
    FUNCTION,
    KERNEL,
    Route,
    is_traced_by_compiler,
    may_run_kernel,
)
from opkiln.torch._support import HAS_CUSTOM_OPS

Tensors = Sequence[Optional[Tensor]]
Backward = Callable[..., Tensors]


# Ops raise TypeError and ValueError for what torch's layers raise RuntimeError.
class WrongTypeError(TypeError, RuntimeError):
    pass


class WrongValueError(ValueError, RuntimeError):
    pass


def as_torch_raises(error: Exception) -> RuntimeError:
    return (WrongTypeError if isinstance(error, TypeError) else WrongValueError)(*error.args)


def check_shape(x: Tensor, shape: Sequence[int]) -> int:
    """Returns how many dimensions make a row."""
    dims = len(shape)
    if dims == 0 or x.shape[-dims:] != tuple(shape):
        raise WrongValueError(
            f"normalized_shape {tuple(shape)} must be the last one or more dimensions of the"
            f" input, whose shape is {tuple(x.shape)}"
        )
    return dims


def contiguous(*tensors: Optional[Tensor]) -> List[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


class Passes(Protocol):
    """An op's arithmetic. It has this twice: as kernels, and as formulas in torch's operations."""

    @property
    def forward(self) -> Callable[..., List[Tensor]]:
        """Takes the op's arguments. Gives its outputs, and then any extras for backward."""

    @property
    def backward(self) -> Backward:
        """Takes the first output's gradient, what was saved, `wanted`, and the op's options.

        For each tensor argument, `wanted` has a flag, and the result has a gradient or None.
        """


class RowOp:
    """`parameters` are those of the forward pass, each as a custom op's schema spells it."""

    def __init__(self, parameters: Sequence[str], kernels: Passes, formulas: Passes) -> None:
        self._parameters, self._kernels, self._formulas = parameters, kernels, formulas
        is_tensor = [parameter.startswith("Tensor") for parameter in parameters]
        self._tensor_places = [place for place, flag in enumerate(is_tensor) if flag]
        self._option_places = [place for place, flag in enumerate(is_tensor) if not flag]

        class RowOpFunction(torch.autograd.Function):
            forward = staticmethod(self.forward)

            @staticmethod
            def backward(ctx: Any, *dys: Tensor) -> Tuple[Optional[Tensor], ...]:
                wanted = self._tensors_of(ctx.needs_input_grad[1:])
                return (None, *self._in_places(self.backward(ctx, dys, wanted, self.gradients)))

        # Function.apply is a wrapper for torch.func, which costs as much as the rest of a call.
        self.apply: Callable[..., Any] = super(torch.autograd.Function, RowOpFunction).apply

    def passes_for(self, *tensors: Optional[Tensor]) -> Passes:
        return self._kernels if may_run_kernel(*tensors) else self._formulas

    def forward(self, ctx: Any, with_kernel: bool, *arguments: Any) -> Any:
        """The forward pass of an autograd.Function. `apply` takes what follows `ctx`."""
        results = (self._kernels if with_kernel else self._formulas).forward(*arguments)
        self.save(ctx, arguments, results)
        return self.outputs(arguments, results)

    def gradients(self, dy: Tensor, saved: Tensors, *rest: Any, **keywords: Any) -> Tensors:
        return self.passes_for(dy, *saved).backward(dy, saved, *rest, **keywords)

    def run(self, route: Route, *arguments: Any) -> Any:
        """Gives the outputs by any route but TORCH."""
        if route is KERNEL or route is CUSTOM_OP:
            results = (self._kernels.forward if route is KERNEL else self._custom_op)(*arguments)
            return self.outputs(arguments, results)
        return self.apply(route is FUNCTION, *arguments)

    def outputs(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> Any:
        return results[0]

    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Keeps the first output and the options. An op that needs more overrides this."""
        ctx.save_for_backward(results[0])
        ctx.options = self._options_of(arguments)

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        return run(dys[0], ctx.saved_tensors, wanted, *ctx.options)

    def define_custom_op(self, name: str) -> None:
        """Defines opkiln::NAME, whose results are the forward pass's, unless torch is too old."""
        if not HAS_CUSTOM_OPS:
            return

        def kernels_backward(dy: Tensor, saved: Tensors, *rest: Any) -> List[Tensor]:
            # The graph was traced before anyone could know of this.
            if forward_ad._current_level >= 0 and any(
                forward_ad.unpack_dual(it).tangent is not None for it in _present((dy, *saved))
            ):
                raise RuntimeError(
                    f"the compiled backward pass of opkiln::{name} has no forward-mode derivative;"
                    " run the forward pass inside dual_level() too, or without torch.compile"
                )
            return _present(self._kernels.backward(dy, saved, *rest))

        def formulas_backward(*arguments: Any) -> List[Tensor]:
            return _present(self._formulas.backward(*arguments))

        def traced(dy: Tensor, saved: Tensors, wanted: Sequence[bool], *options: Any) -> Tensors:
            gradients = iter(gradients_op(dy, list(saved), wanted, *options))
            return [next(gradients) if flag else None for flag in wanted]

        def backward(ctx: Any, dys: Tensors) -> Tuple[Optional[Tensor], ...]:
            wanted = self._tensors_of(ctx.needs_input_grad)
            run: Any = traced if all(map(is_traced_by_compiler, _present(dys))) else self.gradients
            return self._in_places(self.backward(ctx, dys, wanted, run))

        parameters = ["Tensor dy", "Tensor?[] saved", "bool[] wanted"]
        parameters += self._options_of(self._parameters)
        gradients_op = _define(f"{name}_gradients", parameters, kernels_backward, formulas_backward)
        _define(
            name, self._parameters, self._kernels.forward, self._formulas.forward
        ).register_autograd(
            backward, setup_context=lambda ctx, inputs, output: self.save(ctx, inputs, output)
        )
        self._custom_op = getattr(torch.ops.opkiln, name).default

    def _tensors_of(self, arguments: Sequence[Any]) -> List[Any]:
        return [arguments[place] for place in self._tensor_places]

    def _options_of(self, arguments: Sequence[Any]) -> List[Any]:
        return [arguments[place] for place in self._option_places]

    def _in_places(self, gradients: Tensors) -> Tuple[Optional[Tensor], ...]:
        """autograd wants one for each argument."""
        spread: List[Optional[Tensor]] = [None] * len(self._parameters)
        for place, gradient in zip(self._tensor_places, gradients):
            spread[place] = gradient
        return tuple(spread)


def _present(tensors: Iterable[Optional[Tensor]]) -> List[Tensor]:
    """A custom op cannot return None."""
    return [tensor for tensor in tensors if tensor is not None]


def _define(
    name: str,
    parameters: Sequence[str],
    kernel: Callable[..., List[Tensor]],
    formula: Callable[..., List[Tensor]],
) -> Any:
    """The compiler learns the shapes and dtypes of the kernel's results from the formula."""
    schema = f"({', '.join(parameters)}) -> Tensor[]"
    op = torch.library.custom_op(f"opkiln::{name}", kernel, mutates_args=(), schema=schema)
    op.register_fake(lambda *arguments: [it.new_empty(it.shape) for it in formula(*arguments)])
    return op
