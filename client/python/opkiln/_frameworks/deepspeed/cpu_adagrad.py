"""DeepSpeed's cpu_adagrad. Every setting comes with each step, so there is nothing to create."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ..calls import fused, upload

_FIRST_TO_DECAY_AS_TORCH = (0, 19, 8)


def create_adagrad(*_: Any) -> int:
    return 0


destroy_adagrad = create_adagrad


def _decays_only_sum() -> bool:
    """Earlier releases leave weight decay out of the numerator, and their runs must reproduce."""
    deepspeed = sys.modules.get("deepspeed")
    parts = (f"__version_{part}__" for part in ("major", "minor", "patch"))
    return tuple(getattr(deepspeed, part, 0) for part in parts) < _FIRST_TO_DECAY_AS_TORCH


def adagrad_update(
    _number: int,
    _step: int,
    lr: float,
    eps: float,
    weight_decay: float,
    p: Tensor,
    g: Tensor,
    v: Tensor,
    copy: Tensor | None = None,
) -> int:
    options = {"lr": float(lr), "eps": float(eps), "weight_decay": float(weight_decay)}
    fused("adagrad", p, g, v, _decay_only_sum=_decays_only_sum(), **options)
    upload(p, copy)
    return 0


adagrad_update_copy = adagrad_update
