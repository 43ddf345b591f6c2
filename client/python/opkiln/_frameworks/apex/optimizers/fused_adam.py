from __future__ import annotations

from typing import Any, Callable

import torch

from opkiln._frameworks import amp_c
from opkiln.torch._optim.shards import local

from ._base import FusedOptimizer, Group, by_device, next_step


class FusedAdam(FusedOptimizer):
    _state_keys = ("exp_avg", "exp_avg_sq")
    _keeps_float32_state = True

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if master_weights and not capturable:
            raise RuntimeError("master_weights needs capturable=True")
        self.capturable, self.master_weights = capturable, master_weights
        self.param_groups_master: list[Group] = []
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        super().__init__(params, set_grad_none, amsgrad, **defaults, weight_decay=weight_decay)
        self.adam_w_mode = int(adam_w_mode)
        self.multi_tensor_adam = amp_c.multi_tensor_adam
        self._step_supports_amp_scaling = capturable

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        params = group["params"]
        masters = [p.detach().clone().float() if self.master_weights else None for p in params]
        self.param_groups_master.append({"params": masters})
        if self.capturable and params:
            group["lr"] = torch.as_tensor(group["lr"]).to(
                params[0].device, torch.float32, copy=True
            )

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = None,
        grad_norms: Any = None,
        grad_scaler: Any = None,
    ) -> Any:
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError("step() no longer takes grads, output_params, scale or grad_norms")
        if self.capturable:
            return self._run(closure, lambda: self._step_on_device(grad_scaler))
        return self._run(closure, self._step)

    def _options(self, group: Group) -> tuple[Any, ...]:
        modes = group["step"], self.adam_w_mode, group["bias_correction"]
        return (group["lr"], *group["betas"], group["eps"], *modes, group["weight_decay"])

    def _batches(self, group: Group) -> Any:
        batches = by_device(group["params"])
        if any(param.dtype == torch.float64 for params in batches for param in params):
            raise RuntimeError("FusedAdam supports only float16, bfloat16 and float32")
        return batches

    def _step(self) -> None:
        for group in self.param_groups:
            batches = self._batches(group)
            if group["params"]:
                next_step(group)
            for params in batches:
                self._apply(self.multi_tensor_adam, self._lists(params), *self._options(group))

    def _step_on_device(self, scaler: Any) -> None:
        inv_scale = self._loss_scale(scaler).double().reciprocal()
        for group, master_group in zip(self.param_groups, self.param_groups_master):
            batches = self._batches(group)
            self._advance_on_device(group)
            masters = dict(zip(group["params"], master_group["params"]))
            for params in batches:
                lists = self._lists(params)
                if self.master_weights:
                    lists.append([local(masters[param], param, "master") for param in params])
                function = amp_c.multi_tensor_adam_capturable
                self._apply(function, lists, *self._options(group), inv_scale, follows_copy=True)
