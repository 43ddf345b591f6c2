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
Options = Tuple[Any, ...]
Backward = Callable[..., Tensors]


# Ops raise TypeError and ValueError for what torch's layers raise RuntimeError.
class WrongTypeError(TypeError, RuntimeError):
    pass


class WrongValueError(ValueError, RuntimeError):
    pass


def check_shape(x: Tensor, shape: Sequence[int]) -> int:
    """Returns how many dimensions make a row."""
    dims, sizes = len(shape), x.shape
    # A slice of a torch.Size is slow to make.
    if dims == 1 and len(sizes) > 0 and sizes[-1] == shape[0]:
        return 1
    if dims == 0 or sizes[-dims:] != tuple(shape):
        raise WrongValueError(
            f"normalized_shape {tuple(shape)} must be the last one or more dimensions of the"
            f" input, whose shape is {tuple(sizes)}"
        )
    return dims


class Passes(Protocol):
    """An op's arithmetic. It has this twice: as kernels, and as formulas in torch's operations."""

    @property
    def forward(self) -> Callable[..., List[Tensor]]:
        """Takes the options and the tensors. Gives the outputs, then any extras for backward."""

    @property
    def backward(self) -> Backward:
        """Takes the options, the first output's gradient, what was saved, and `wanted`.

        For each tensor argument, `wanted` has a flag, and the result has a gradient or None.
        """


class RowOp:
    """`tensors` and `options` are the parameters, each as a custom op's schema spells it."""

    def __init__(
        self, tensors: Sequence[str], options: Sequence[str], kernels: Passes, formulas: Passes
    ) -> None:
        self._tensors, self._options = tensors, options
        self._kernels, self._formulas = kernels, formulas

        def backward(ctx: Any, *dys: Tensor) -> Tuple[Optional[Tensor], ...]:
            return (None, None, *self.backward(ctx, dys, ctx.needs_input_grad[2:], self.gradients))

        passes = {"forward": staticmethod(self.forward), "backward": staticmethod(backward)}
        function: Any = type("RowOpFunction", (torch.autograd.Function,), passes)
        # torch wraps both passes in Python code that we need not, and that costs as much as they.
        self._apply: Any = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        function._backward_cls.apply = backward

    def passes_for(self, tensors: Tuple[Any, ...]) -> Passes:
        return self._kernels if may_run_kernel(tensors) else self._formulas

    def forward(self, ctx: Any, with_kernel: bool, options: Options, *tensors: Any) -> Any:
        """The forward pass of an autograd.Function."""
        results = (self._kernels if with_kernel else self._formulas).forward(options, tensors)
        self.save(ctx, options, tensors, results)
        return self.outputs(tensors, results)

    def gradients(
        self, options: Options, dy: Tensor, saved: Tensors, wanted: Sequence[bool], *more: Any
    ) -> Tensors:
        passes = self._kernels if may_run_kernel((dy, *saved)) else self._formulas
        return passes.backward(options, dy, saved, wanted, *more)

    def run(self, route: Route, options: Options, tensors: Tensors) -> Any:
        """Gives the outputs by any route but TORCH."""
        if route is KERNEL:
            return self.outputs(tensors, self._kernels.forward(options, tensors))
        if route is CUSTOM_OP:
            return self.outputs(tensors, self._custom_op(*tensors, *options))
        return self._apply(route is FUNCTION, options, *tensors)

    def outputs(self, tensors: Tensors, results: Sequence[Tensor]) -> Any:
        return results[0]

    def save(self, ctx: Any, options: Options, tensors: Any, results: Sequence[Tensor]) -> None:
        """Keeps the first output and the options. An op that needs more overrides this."""
        ctx.save_for_backward(results[0])
        ctx.options = options

    def backward(self, ctx: Any, dys: Tensors, wanted: Sequence[bool], run: Backward) -> Tensors:
        return run(ctx.options, dys[0], ctx.saved_tensors, wanted)

    def define_custom_op(self, name: str) -> None:
        """Defines opkiln::NAME, whose results are the forward pass's, unless torch is too old."""
        if not HAS_CUSTOM_OPS:
            return

        count = len(self._tensors)

        def forward(passes: Passes, *arguments: Any) -> List[Tensor]:
            return passes.forward(arguments[count:], arguments[:count])

        def gradients(passes: Passes, dy: Any, saved: Any, wanted: Any, *options: Any) -> Any:
            # The graph was traced before anyone could know of this.
            may_be_dual = passes is self._kernels and forward_ad._current_level >= 0
            if may_be_dual and any(
                forward_ad.unpack_dual(it).tangent is not None for it in _present((dy, *saved))
            ):
                raise RuntimeError(
                    f"the compiled backward pass of opkiln::{name} has no forward-mode derivative;"
                    " run the forward pass inside dual_level() too, or without torch.compile"
                )
            return _present(passes.backward(options, dy, saved, wanted))

        def traced(options: Options, dy: Tensor, saved: Tensors, wanted: Any) -> Tensors:
            found = iter(gradients_op(dy, list(saved), list(wanted), *options))
            return [next(found) if flag else None for flag in wanted]

        def save(ctx: Any, inputs: Any, output: Any) -> None:
            self.save(ctx, inputs[count:], inputs[:count], output)

        def backward(ctx: Any, dys: Tensors) -> Tuple[Optional[Tensor], ...]:
            run: Any = traced if all(map(is_traced_by_compiler, _present(dys))) else self.gradients
            found = self.backward(ctx, dys, ctx.needs_input_grad[:count], run)
            return (*found, *[None] * len(self._options))

        for_gradients = "Tensor dy", "Tensor?[] saved", "bool[] wanted"
        gradients_op = self._define(f"{name}_gradients", for_gradients, gradients)
        self._define(name, self._tensors, forward).register_autograd(backward, setup_context=save)
        self._custom_op = getattr(torch.ops.opkiln, name).default

    def _define(self, name: str, parameters: Sequence[str], run: Callable[..., Any]) -> Any:
        """The compiler learns the shapes and dtypes of the kernels' results from the formulas."""

        def real(*arguments: Any) -> Any:
            return run(self._kernels, *arguments)

        def fake(*arguments: Any) -> Any:
            return [it.new_empty(it.shape) for it in run(self._formulas, *arguments)]

        schema = f"({', '.join([*parameters, *self._options])}) -> Tensor[]"
        op = torch.library.custom_op(f"opkiln::{name}", real, mutates_args=(), schema=schema)
        op.register_fake(fake)
        return op


def _present(tensors: Iterable[Optional[Tensor]]) -> List[Tensor]:
    """A custom op cannot return None."""
    return [tensor for tensor in tensors if tensor is not None]
