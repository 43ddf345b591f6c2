"""DeepSpeed's fused_lamb."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..calls import adam_options, fused


def lamb(
    p: Tensor,
    copy: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    eps_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    """Returns the trust ratio. Unlike apex's, it corrects the rate and not the moments."""
    if bias_correction:
        lr = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    ratio = p.new_empty(1, dtype=torch.promote_types(p.dtype, torch.float32))
    options = adam_options(step, lr, beta1, beta2, eps, weight_decay, False)
    options.update(always_adapt=True, min_ratio=float(min_coeff), max_ratio=float(max_coeff))
    options.update(grad_multiplier=1 / float(grad_scale), _eps_inside_sqrt=eps_mode == 0)
    fused("lamb", p, g, m, v, copy_to=copy if copy.numel() else None, ratios=ratio, **options)
    return ratio
