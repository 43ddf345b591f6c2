from __future__ import annotations

from typing import Any

from opkiln._frameworks import amp_c
from opkiln.torch._optim.shards import spread_of

from ._base import LayerwiseOptimizer, by_device, layerwise_options, next_step


class FusedLAMB(LayerwiseOptimizer):
    _state_keys = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        shard_group: Any = None,
    ) -> None:
        defaults: Any = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging)
        defaults.update(max_grad_norm=max_grad_norm)
        super().__init__(params, set_grad_none, amsgrad, shard_group=shard_group, **defaults)
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb
        self.multi_tensor_lamb = amp_c.multi_tensor_lamb

    def _step(self) -> None:
        norm, limit = self._clipping(self.use_nvlamb)
        for group in self.param_groups:
            next_step(group)
            for params in by_device(group["params"]):
                clipping = norm.to(params[0].device), limit
                options = *layerwise_options(group), self.adam_w_mode, *clipping, self.use_nvlamb
                lists, spread = self._lists(params), spread_of(params[0])
                self._apply(self.multi_tensor_lamb, lists, *options, spread=spread)
