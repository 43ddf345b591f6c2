"""ColossalAI's CPU Adam module, which has had this interface under five names."""

from __future__ import annotations

from torch import Tensor

from opkiln._frameworks.calls import adam_options, cpu_adam, grad_multiplier


class CPUAdamOptimizer:
    def __init__(
        self,
        _lr: float,
        _beta1: float,
        _beta2: float,
        _eps: float,
        _weight_decay: float,
        adamw_mode: bool,
    ) -> None:
        self._adamw = bool(adamw_mode)

    def step(
        self,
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
        loss_scale: float,
    ) -> None:
        options = adam_options(step, lr, beta1, beta2, eps, weight_decay, bias_correction)
        options["grad_multiplier"] = grad_multiplier(loss_scale)
        cpu_adam(p, g, m, v, adamw=self._adamw, **options)
