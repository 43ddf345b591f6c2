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
    def backward(self) -> Callable[..., Tensors]:
        """Takes each output's gradient, what was saved, `wanted`, and the op's other arguments.

        For each tensor argument, `wanted` has a flag, and the result has a gradient or None.
        """


class RowOp:
    """`parameters` are those of the forward pass, each as a custom op's schema spells it."""

    def __init__(
        self, parameters: Sequence[str], kernels: Passes, formulas: Passes, outputs: int = 1
    ) -> None:
        self._outputs = outputs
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
        return results[0] if self._outputs == 1 else tuple(results[: self._outputs])

    def backward(
        self, ctx: Any, dys: Sequence[Tensor], wanted: Sequence[bool], run: Callable[..., Tensors]
    ) -> Tensors:
        saved, options = self.restore(ctx)
        return run(dys, saved, wanted, options)

    def gradients(self, dys: Any, saved: Tensors, wanted: Sequence[bool], options: Any) -> Tensors:
        return self.passes_for(*dys, *saved).backward(*dys, saved, wanted, *options)

    def run(self, route: Route, *arguments: Any) -> Any:
        """Gives the output, or all of them, by any route but TORCH."""
        if route is KERNEL or route is CUSTOM_OP:
            results = (self._kernels.forward if route is KERNEL else self._custom_op)(*arguments)
            return results[0] if self._outputs == 1 else tuple(results[: self._outputs])
        return self.apply(route is FUNCTION, *arguments)

    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        """Keeps the op's tensors and then the extras. An op that needs others overrides this."""
        ctx.save_for_backward(*self._tensors_of(arguments), *results[1:])
        ctx.options = self._options_of(arguments)

    def restore(self, ctx: Any) -> Tuple[Tensors, Sequence[Any]]:
        return ctx.saved_tensors, ctx.options

    def define_custom_op(self, name: str) -> None:
        """Defines opkiln::NAME, whose results are the forward pass's, unless torch is too old."""
        if not HAS_CUSTOM_OPS:
            return

        def kernels_backward(*arguments: Any) -> List[Tensor]:
            # The graph was traced before anyone could know of this.
            if forward_ad._current_level >= 0 and any(
                forward_ad.unpack_dual(dy).tangent is not None for dy in arguments[: self._outputs]
            ):
                raise RuntimeError(
                    f"the compiled backward pass of opkiln::{name} has no forward-mode derivative;"
                    " run the forward pass inside dual_level() too, or without torch.compile"
                )
            return _present(self._kernels.backward(*arguments))

        def formulas_backward(*arguments: Any) -> List[Tensor]:
            return _present(self._formulas.backward(*arguments))

        def traced(dys: Any, saved: Tensors, wanted: Sequence[bool], options: Any) -> Tensors:
            gradients = iter(gradients_op(*dys, list(saved), wanted, *options))
            return [next(gradients) if flag else None for flag in wanted]

        def backward(ctx: Any, of_results: Sequence[Tensor]) -> Tuple[Optional[Tensor], ...]:
            dys, wanted = of_results[: self._outputs], self._tensors_of(ctx.needs_input_grad)
            run = traced if all(map(is_traced_by_compiler, dys)) else self.gradients
            return self._in_places(self.backward(ctx, dys, wanted, run))

        parameters = [f"Tensor dy{output or ''}" for output in range(self._outputs)]
        parameters += ["Tensor?[] saved", "bool[] wanted"]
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
