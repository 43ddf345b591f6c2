"""DeepSpeed's fused_lion."""

from __future__ import annotations

from torch import Tensor

from ..calls import TensorLists, fused, unpack


def multi_tensor_lion(
    _chunk: int,
    _flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    _step: int,
    weight_decay: float,
) -> None:
    g, p, m = unpack(lists, 3)
    # DeepSpeed's GPU kernel counts zero as negative.
    fused("lion", p, g, m, *map(float, (lr, beta1, beta2, weight_decay)), _sign_of_zero=-1.0)
