"""scaled_softmax_cuda."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opkiln._frameworks import softmax

backward = softmax.backward


def forward(x: Tensor, scale: Any) -> Tensor:
    return softmax.probabilities(x, scale)
