"""apex's amp_C. ColossalAI and DeepSpeed took their multi-tensor functions from it.

Each of those starts with a chunk size, which is only a hint, a flag, and lists of tensors.
Arguments that only go by keyword are ours.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opkiln._frameworks.calls import TensorLists, adam_options, fused, unpack
from opkiln.torch._optim.shards import Spread, combine


def _norms(x: list[Tensor], flag: Tensor, per_tensor: Any, **options: Any) -> tuple[Tensor, Tensor]:
    total = torch.empty(1, dtype=torch.float32, device=x[0].device if x else flag.device)
    each = total.new_empty(len(x) if per_tensor else 0)
    fused("l2norm", x, total, each if per_tensor else None, found_inf=flag, **options)
    return total, each


def multi_tensor_l2norm(
    _chunk: int, flag: Tensor, lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    (x,) = unpack(lists, 1)
    return _norms(x, flag, per_tensor)


def multi_tensor_l2norm_mp(
    chunk: int, flag: Tensor, lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    was_set = flag.reshape(1) != 0
    total, each = multi_tensor_l2norm(chunk, flag, lists, per_tensor)
    return total.masked_fill_(was_set, 0), each.masked_fill_(was_set, 0)


def multi_tensor_unscale_l2norm(
    _chunk: int, flag: Tensor, lists: TensorLists, inv_scale: Tensor, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    (x,) = unpack(lists, 1)
    return _norms(x, flag, per_tensor, inv_scale=inv_scale)


def multi_tensor_l2norm_scale(
    chunk: int, flag: Tensor, lists: TensorLists, scale: float, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    norms = _norms(unpack(lists, 2)[0], flag, per_tensor)
    multi_tensor_scale(chunk, flag, lists, scale)
    return norms


def multi_tensor_scale(_chunk: int, flag: Tensor, lists: TensorLists, scale: float) -> None:
    fused("scale", *unpack(lists, 2), float(scale), flag)


def multi_tensor_axpby(
    _chunk: int, flag: Tensor, lists: TensorLists, a: float, b: float, arg_to_check: int
) -> None:
    checks = arg_to_check in (-1, 0), arg_to_check in (-1, 1)
    fused("axpby", *unpack(lists, 3), float(a), float(b), flag, *checks)


def multi_tensor_adam(
    _chunk: int,
    _flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    *,
    grad_multiplier: float = 1.0,
) -> None:
    g, p, m, v = unpack(lists, 4)
    options = adam_options(step, lr, beta1, beta2, eps, weight_decay, bias_correction)
    fused("adam", p, g, m, v, adamw=bool(mode), grad_multiplier=grad_multiplier, **options)


def multi_tensor_adam_capturable(
    _chunk: int,
    flag: Tensor,
    lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
    *,
    follows_copy: bool = False,
) -> None:
    g, p, m, v, master = unpack(lists, 4, optional=1)
    options = adam_options(0, 0, beta1, beta2, eps, weight_decay, bias_correction)
    options.update(lr_tensor=lr, step_tensor=step, inv_scale=inv_scale, unscaled_to=g, skip=flag)
    options.update(_follows_copy=follows_copy)
    updated, copy = (p, None) if master is None else (master, p)
    fused("adam", updated, g, m, v, adamw=bool(mode), copy_to=copy, **options)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_sgd(
    _chunk: int,
    flag: Tensor,
    lists: TensorLists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
    scale: float,
) -> None:
    g, p, m, copy = unpack(lists, 3, optional=1)
    numbers = float(lr), float(momentum), float(dampening), float(weight_decay)
    switches = bool(nesterov), bool(first_run), bool(decay_after_momentum)
    fused("sgd", p, g, m, *numbers, *switches, float(scale), copy_to=copy, skip=flag)


def multi_tensor_adagrad(
    _chunk: int,
    _flag: Tensor,
    lists: TensorLists,
    lr: float,
    eps: float,
    mode: int,
    weight_decay: float,
) -> None:
    g, p, v = unpack(lists, 3)
    options = {"lr": float(lr), "eps": float(eps), "weight_decay": float(weight_decay)}
    fused("adagrad", p, g, v, decoupled=bool(mode), **options)


def multi_tensor_novograd(
    _chunk: int,
    flag: Tensor,
    lists: TensorLists,
    grad_norms: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
    *,
    measured: Tensor | None = None,
) -> None:
    g, p, m = unpack(lists, 3)
    options = adam_options(step, lr, beta1, beta2, eps, weight_decay, bias_correction)
    options.update(grad_averaging=bool(grad_averaging), decoupled=bool(mode), found_inf=flag)
    fused(
        "_novograd", p, g, m, grad_norms, use_largest=norm_type == 0, measured=measured, **options
    )


def _lamb(spread: Spread | None, p: list[Tensor], *lists: list[Tensor], **options: Any) -> None:
    if spread is not None:
        squares = torch.zeros(len(p), 2, dtype=torch.float64, device=p[0].device)
        fused("lamb", p, *lists, _squares_to=squares, **options)
        options.update(_squares=combine(squares, spread))
    fused("lamb", p, *lists, **options)


def multi_tensor_lamb(
    _chunk: int,
    flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = None,
    *,
    spread: Spread | None = None,
) -> None:
    g, p, m, v = unpack(lists, 4)
    options = adam_options(step, lr, beta1, beta2, eps, weight_decay, bias_correction)
    options.update(grad_averaging=bool(grad_averaging), always_adapt=bool(use_nvlamb))
    options.update(grad_norm=grad_norm, max_grad_norm=float(max_grad_norm), found_inf=flag)
    _lamb(spread, p, g, m, v, adamw=bool(mode), _update_to=g, **options)


def multi_tensor_lamb_mp(
    _chunk: int,
    flag: Tensor,
    lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    grad_norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool | None,
    _found_inf: Tensor,
    inv_scale: Tensor,
    *,
    spread: Spread | None = None,
    follows_copy: bool = False,
) -> None:
    g, p, m, v, copy = unpack(lists, 4, optional=1)
    options = adam_options(0, 0, beta1, beta2, eps, weight_decay, bias_correction)
    options.update(grad_averaging=bool(grad_averaging), always_adapt=bool(use_nvlamb))
    options.update(lr_tensor=lr, step_tensor=step, inv_scale=inv_scale, skip=flag)
    # The op's limit is a number, and reading the tensor would wait for the GPU.
    options.update(
        grad_norm=grad_norm / max_grad_norm, max_grad_norm=1.0, _follows_copy=follows_copy
    )
    _lamb(spread, p, g, m, v, adamw=bool(mode), copy_to=copy, _update_to=g, **options)


def multi_tensor_lamb_stage1_cuda(
    _chunk: int,
    _flag: Tensor,
    lists: TensorLists,
    decays: Tensor,
    step: int,
    beta1: float,
    beta2: float,
    eps: float,
    grad_norm: Tensor,
    max_grad_norm: float,
) -> None:
    g, p, m, v, update = unpack(lists, 5)
    numbers = int(step), float(beta1), float(beta2), float(eps)
    fused("_lamb_stage1", p, g, m, v, update, decays, *numbers, grad_norm, float(max_grad_norm))


def multi_tensor_lamb_stage2_cuda(
    _chunk: int,
    _flag: Tensor,
    lists: TensorLists,
    param_norms: Tensor,
    update_norms: Tensor,
    lr: float,
    weight_decay: float,
    use_nvlamb: bool | None = None,
) -> None:
    adapts = bool(use_nvlamb or weight_decay)
    fused("_lamb_stage2", *unpack(lists, 2), param_norms, update_norms, float(lr), adapts)


def update_scale_hysteresis(
    scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    tensors = scale, growth_tracker, hysteresis_tracker, found_inf
    numbers = float(growth_factor), float(backoff_factor), int(growth_interval), int(hysteresis)
    fused("_update_scale_hysteresis", *tensors, *numbers)
    return scale
