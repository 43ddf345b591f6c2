"""scaled_masked_softmax_cuda."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opkiln._frameworks import softmax

backward = softmax.backward


def forward(x: Tensor, mask: Tensor, scale: Any) -> Tensor:
    return softmax.probabilities(x, scale, mask)


def get_batch_per_block(_queries: int, keys: int, _batches: int, _heads: int) -> int:
    """The rows that a block of the original takes, although our kernel takes any number.

    Callers choose by it between this op and torch's, and their two paths differ: the fused causal
    one ignores the mask and refuses scores that are not square. So the choice must stay as it was.
    """
    padded_keys = 1 << max(keys - 1, 0).bit_length()
    warps = 128 // min(padded_keys, 32)
    return warps * (2 if padded_keys <= 128 else 1)
