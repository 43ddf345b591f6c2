from __future__ import annotations

from typing import Any, Callable

import torch

from opkiln._frameworks import amp_c
from opkiln.torch._optim.shards import local, spread_of

from ._base import Group, LayerwiseOptimizer, by_device, layerwise_options


class FusedMixedPrecisionLamb(LayerwiseOptimizer):
    _state_keys = ("exp_avg", "exp_avg_sq")
    _keeps_float32_state = True
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        step: Any = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        *,
        shard_group: Any = None,
    ) -> None:
        defaults = dict(lr=lr, step=step, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging)
        defaults.update(max_grad_norm=max_grad_norm)
        super().__init__(params, True, amsgrad, shard_group=shard_group, **defaults)
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb
        self.reduced_precision_dtype = reduced_precision_dtype
        self.param_groups_full_precision: list[Group] = []

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        device = group["params"][0].device if group["params"] else "cpu"
        group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)
        group["step"] = torch.tensor([int(group["step"])], dtype=torch.int32, device=device)

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        return self._run(closure, lambda: self._step_on_device(grad_scaler))

    def _make_masters(self) -> None:
        """At a group's first step, so that they follow weights which were loaded before it."""
        for group in self.param_groups[len(self.param_groups_full_precision) :]:
            masters = [
                param.detach().clone().float()
                if param.dtype == self.reduced_precision_dtype
                else None
                for param in group["params"]
            ]
            self.param_groups_full_precision.append({"params": masters})

    def _step_on_device(self, scaler: Any) -> None:
        self._make_masters()
        scale = self._loss_scale(scaler)
        norm, limit = self._clipping(self.use_nvlamb)
        clipping = norm.to(scale.device), scale * limit, self.use_nvlamb
        scaling = self._dummy_overflow_buf, scale.double().reciprocal()
        for group, master_group in zip(self.param_groups, self.param_groups_full_precision):
            self._advance_on_device(group)
            masters = dict(zip(group["params"], master_group["params"]))
            options = *layerwise_options(group), self.adam_w_mode, *clipping, *scaling
            for params in by_device(group["params"]):
                g, p, m, v = self._lists(params)
                copies: list[Any] = [None] * len(p)
                for index, param in enumerate(params):
                    if masters[param] is not None:
                        copies[index], p[index] = p[index], local(masters[param], param, "master")
                ours = dict(spread=spread_of(params[0]), follows_copy=True)
                self._apply(amp_c.multi_tensor_lamb_mp, [g, p, m, v, copies], *options, **ours)
