"""Decides whether a norm's backward pass can do with the output in place of the input.

It recovers the normalised row as (y - bias) / weight, which fails where the weight is zero or small
beside the bias. No buffer of a fixed size can make up for that, as all weights may be zero, so for
such parameters the input is kept after all.
"""

from typing import ClassVar, Optional, cast

import torch
from torch import Tensor

# How many times the output's rounding error may grow in the division.
_MAX_ERROR_GROWTH = 8

# The reciprocal of a smaller one might overflow.
_MIN_WEIGHT = 1e-29


def is_invertible(weight: Optional[Tensor], bias: Optional[Tensor], dtype: torch.dtype) -> Tensor:
    """A scalar on the parameters' device, for an output of `dtype`. One parameter must exist."""
    # Underflow in the output costs as much precision as a bias of the smallest normal number.
    floor = max(torch.finfo(dtype).tiny / _MAX_ERROR_GROWTH, _MIN_WEIGHT)
    needed = floor if bias is None else bias.detach().float().abs() / _MAX_ERROR_GROWTH + floor
    available = 1.0 if weight is None else weight.detach().float().abs()
    return cast(Tensor, available >= needed).all()


class HeldInput:
    """Holds an input unless the output can replace it. Without `invertible`, it cannot.

    Waiting for a GPU's answer at once would leave it idle. So that is collected by the next such
    norm, when the work between the two is already queued, or else by the backward pass.
    """

    _newest: ClassVar[Optional["HeldInput"]] = None

    def __init__(self, x: Tensor, invertible: Optional[Tensor]) -> None:
        self._x: Optional[Tensor] = x.detach()
        self._version = x._version
        self._invertible = invertible is not None and invertible.to("cpu", non_blocking=True)
        self._answered = None
        if invertible is None or not x.is_cuda:
            self._settle()
            return
        self._answered = torch.cuda.current_stream(x.device).record_event()
        previous, HeldInput._newest = HeldInput._newest, self
        if previous is not None:
            previous._settle()

    def _settle(self) -> None:
        if self._answered is not None:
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
