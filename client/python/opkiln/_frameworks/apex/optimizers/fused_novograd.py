from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opkiln._frameworks import amp_c

from ._base import FusedOptimizer, Group, by_device, layerwise_options, next_step


def _first_norms(group: Group, params: list[Any]) -> Tensor:
    if group["init_zero"] or not params:
        return torch.zeros(len(params))
    order = 2 if group["norm_type"] == 2 else float("inf")
    return torch.stack([param.grad.float().flatten().norm(order) for param in params])


class FusedNovoGrad(FusedOptimizer):
    _state_keys = ("exp_avg",)

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if norm_type not in (0, 2):
            raise RuntimeError("norm_type must be 2, or 0 for the largest magnitude")
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging)
        defaults.update(norm_type=norm_type, init_zero=init_zero)
        super().__init__(params, set_grad_none, amsgrad, **defaults)
        self.moment_mode = 0 if reg_inside_moment else 1
        self.multi_tensor_novograd = amp_c.multi_tensor_novograd

    def _step(self) -> None:
        for group in self.param_groups:
            next_step(group)
            active = [param for params in by_device(group["params"]) for param in params]
            # The group keeps one tensor of norms for its 16-bit parameters, and one for the rest.
            kinds = [
                [p for p in active if (p.element_size() > 2) == wide] for wide in (False, True)
            ]
            if "exp_avg_sq" not in group:
                group["exp_avg_sq"] = [_first_norms(group, params) for params in kinds]
            norms = group["exp_avg_sq"]
            options = *layerwise_options(group), self.moment_mode, group["norm_type"]
            for kind, params in enumerate(kinds):
                if params:
                    norms[kind] = norms[kind].to(params[0].device)
                    lists = self._lists(params)
                    self._apply(self.multi_tensor_novograd, lists, norms[kind], *options)
