"""What Megatron's three softmax modules share. metaseq and ColossalAI have copies of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opkiln.torch import scaled_softmax
from opkiln.torch._softmax import input_gradient


# Like the binaries that they replace, these functions are not differentiable themselves.
@torch.no_grad()
def probabilities(
    x: Tensor, scale: Any, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    # Callers pass the scale as a tensor.
    return scaled_softmax(x, float(scale), mask, causal)


@torch.no_grad()
def backward(dy: Tensor, y: Tensor, scale: Any) -> Tensor:
    """Leaves dy alone. Some of the originals overwrite it, but callers use what is returned."""
    return input_gradient(dy, y, float(scale))
