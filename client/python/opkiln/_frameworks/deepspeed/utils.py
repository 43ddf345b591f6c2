"""DeepSpeed's utils. Before 0.9.5, no engine starts without it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import apex_c

flatten = apex_c.flatten
unflatten = apex_c.unflatten


def cast_to_byte_tensor(src_tensor: Any) -> Any:
    """The memory of a tensor, or of each in a list, as a row of bytes."""
    if not isinstance(src_tensor, Tensor):
        return [cast_to_byte_tensor(tensor) for tensor in src_tensor]
    return src_tensor.detach().as_strided((src_tensor.numel(),), (1,)).view(torch.uint8)
