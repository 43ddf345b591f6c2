"""DeepSpeed's cpu_adam."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..calls import adam_options, cpu_adam, fused, upload

# Each optimizer's betas, eps and weight decay, and whether it is AdamW.
_created: dict[int, tuple[tuple[float, ...], bool]] = {}


def create_adam(
    number: int,
    _lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    adamw_mode: bool,
    _should_log: bool = False,
) -> int:
    _created[number] = (beta1, beta2, eps, weight_decay), bool(adamw_mode)
    return 0


def destroy_adam(number: int) -> int:
    _created.pop(number, None)
    return 0


def adam_update(number: int, step: int, lr: float, *rest: Any) -> int:
    if number not in _created:
        raise RuntimeError(f"there is no optimizer {number}; call create_adam first")
    settings, adamw = _created[number]
    # Before 0.3.8 only the four tensors follow, and the bias is always corrected.
    if len(rest) == 4:
        rest = *settings, True, *rest
    _update(adamw, step, lr, *rest)
    return 0


def _update(
    adamw: bool,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    p: Tensor,
    g: Tensor,
    m: Tensor,
    v: Tensor,
    grad_scale: float = 1.0,
    copy: Tensor | None = None,
) -> None:
    options = adam_options(step, lr, beta1, beta2, eps, weight_decay, bias_correction)
    options["grad_multiplier"] = float(grad_scale)
    cpu_adam(p, g, m, v, adamw=adamw, copy_to=copy, **options)


adam_update_scaled = adam_update_scaled_copy = adam_update


def adam_update_copy(*arguments: Any) -> int:
    *_, p, _, _, _, copy = arguments
    adam_update(*arguments[:-1])
    upload(p, copy)
    return 0


def adam_rollback(
    _number: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    _bias_correction: bool,
    *tensors: Tensor,
) -> int:
    """As DeepSpeed's, this undoes an AdamW step, and only in float32."""
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        return -1
    fused("_adam_rollback", *tensors, int(step), *map(float, (lr, beta1, beta2, eps, weight_decay)))
    return 0


def adam_block_numel() -> int:
    """A tensor may be stepped in pieces of this size, with the same result to the last bit."""
    return 64


def adam_copy_supported() -> bool:
    return True


def adam_grad_scale_supported() -> bool:
    return True
