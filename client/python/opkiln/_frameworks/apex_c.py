"""apex's apex_C, which binds two functions that torch also has."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor, _utils


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    flat: Tensor = _utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat`, shaped like `tensors`."""
    return list(_utils._unflatten_dense_tensors(flat, tensors))
