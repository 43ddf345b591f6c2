"""Decides whether a norm's backward pass can do with the output in place of the input.

It recovers the normalised row as (y - bias) / weight, which fails where the weight is zero or small
beside the bias. No buffer of a fixed size can make up for that, as all weights may be zero, so for
such parameters the input is kept after all.
"""

from typing import Any, ClassVar, Optional, Sequence, Tuple, cast

import torch
from torch import Tensor

from opkiln.torch._rows.op import RowOp, Tensors
from opkiln.torch._support import is_capturing

# How many times the output's rounding error may grow in the division.
_MAX_ERROR_GROWTH = 8

# Above the kernels' own limit for a divisor.
_MIN_WEIGHT = 1e-29


def is_invertible(weight: Optional[Tensor], bias: Optional[Tensor], dtype: torch.dtype) -> Tensor:
    """A scalar on the parameters' device, for an output of `dtype`. One parameter must exist."""
    # Underflow in the output costs as much precision as a bias of the smallest normal number.
    floor = max(torch.finfo(dtype).tiny / _MAX_ERROR_GROWTH, _MIN_WEIGHT)
    needed = floor if bias is None else bias.detach().float().abs() / _MAX_ERROR_GROWTH + floor
    available = 1.0 if weight is None else weight.detach().float().abs()
    return cast(Tensor, available >= needed).all()


class HeldInput:
    """Holds a CUDA input until the GPU has said whether the output can replace it.

    Waiting for the answer at once would leave the GPU idle. So it is collected by the next such
    norm, when the work between the two is already queued, or else by the backward pass.
    """

    _newest: ClassVar[Optional["HeldInput"]] = None

    def __init__(self, x: Tensor, invertible: Tensor) -> None:
        self._x: Optional[Tensor] = x.detach()
        self._version = x._version
        self._invertible = invertible.to("cpu", non_blocking=True)
        self._answered = torch.cuda.current_stream(x.device).record_event()
        previous, HeldInput._newest = HeldInput._newest, self
        if previous is not None:
            previous._settle()

    def _settle(self) -> None:
        self._answered.synchronize()
        if self._invertible:
            self._x = None
        if HeldInput._newest is self:
            HeldInput._newest = None

    def get(self) -> Optional[Tensor]:
        """The input, or None if the output serves."""
        self._settle()
        if self._x is not None and self._x._version != self._version:
            raise RuntimeError(
                "the input of a memory-efficient norm was changed in place, but its backward pass"
                " needs it because a weight is nearly zero; use an operation that is not in place"
            )
        return self._x


class NormFromOutput(RowOp):
    """The memory-efficient norm."""

    def save(self, ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
        centered, x, weight, bias, dims, eps, dtype = arguments
        from_output, ctx.held = True, None
        if weight is not None or bias is not None:
            if not x.is_cuda:
                from_output = bool(is_invertible(weight, bias, dtype))
            # A graph cannot wait for the answer, so it works from the input. A call from the output
            # has loaded the kernel for that, but only the one for an aligned input.
            elif is_capturing() or x.data_ptr() % 16:
                from_output = False
            else:
                ctx.held = HeldInput(x, is_invertible(weight, bias, dtype))
        ctx.save_for_backward(results[0] if from_output else x, weight, bias, *results[1:])
        ctx.options = centered, dims, eps, dtype
        ctx.input_dtype = x.dtype if from_output else None

    def restore(self, ctx: Any) -> Tuple[Tensors, Sequence[Any]]:
        saved = ctx.saved_tensors
        if ctx.input_dtype is not None and torch.is_grad_enabled():
            raise RuntimeError("second derivatives need memory_efficient=False")
        x = None if ctx.held is None else ctx.held.get()
        if x is not None:
            return (x, *saved[1:]), ctx.options
        return saved, (*ctx.options, ctx.input_dtype)
