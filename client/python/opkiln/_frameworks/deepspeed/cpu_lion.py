"""DeepSpeed's cpu_lion. Every setting comes with each step, so there is nothing to create."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..calls import fused, upload


def create_lion(*_: Any) -> int:
    return 0


destroy_lion = create_lion


def lion_update(
    _number: int,
    _step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    p: Tensor,
    g: Tensor,
    m: Tensor,
    copy: Tensor | None = None,
) -> int:
    # DeepSpeed's CPU kernel goes by the sign bit.
    fused("lion", p, g, m, *map(float, (lr, beta1, beta2, weight_decay)), _sign_of_zero=1.0)
    upload(p, copy)
    return 0


lion_update_copy = lion_update
