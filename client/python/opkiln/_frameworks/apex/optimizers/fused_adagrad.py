from __future__ import annotations

from typing import Any

from opkiln._frameworks import amp_c

from ._base import FusedOptimizer, by_device


class FusedAdagrad(FusedOptimizer):
    _state_keys = ("sum",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, set_grad_none, lr=lr, eps=eps, weight_decay=weight_decay)
        self.adagrad_w_mode = int(adagrad_w_mode)
        self.multi_tensor_adagrad = amp_c.multi_tensor_adagrad

    def _step(self) -> None:
        for group in self.param_groups:
            options = group["lr"], group["eps"], self.adagrad_w_mode, group["weight_decay"]
            for params in by_device(group["params"]):
                self._apply(self.multi_tensor_adagrad, self._lists(params), *options)
