from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opkiln._frameworks import amp_c
from opkiln.torch._optim.shards import combine, local_grad, spread_of

from ._base import Group, LayerwiseOptimizer, by_device, layerwise_options, next_step


def _measures(group: Group, params: list[Tensor]) -> Tensor:
    """Each whole gradient's sum of squares, or its largest magnitude."""
    largest = group["norm_type"] == 0
    grads = [local_grad(param).flatten() for param in params]
    # The largest of no numbers is an error, and a shard may be empty.
    filled = [grad.float() if grad.numel() else grad.new_zeros(1).float() for grad in grads]
    own = [grad.abs().max() if largest else grad.norm().double().square() for grad in filled]
    for spread in dict.fromkeys(map(spread_of, params)):
        places = [place for place, param in enumerate(params) if spread_of(param) == spread]
        whole = combine(torch.stack([own[place] for place in places]), spread, largest)
        for place, measure in zip(places, whole):
            own[place] = measure
    return torch.stack(own).double()


def _first_norms(group: Group, params: list[Tensor]) -> Tensor:
    if group["init_zero"] or not params:
        return torch.zeros(len(params))
    measures = _measures(group, params)
    return (measures if group["norm_type"] == 0 else measures.sqrt()).float()


class FusedNovoGrad(LayerwiseOptimizer):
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
        *,
        shard_group: Any = None,
    ) -> None:
        if norm_type not in (0, 2):
            raise RuntimeError("norm_type must be 2, or 0 for the largest magnitude")
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging)
        defaults.update(norm_type=norm_type, init_zero=init_zero)
        super().__init__(params, set_grad_none, amsgrad, shard_group=shard_group, **defaults)
        self.moment_mode = 0 if reg_inside_moment else 1
        self.multi_tensor_novograd = amp_c.multi_tensor_novograd

    def _step(self) -> None:
        self._require_whole_tensors()
        for group in self.param_groups:
            next_step(group)
            with_grads = {param for params in by_device(group["params"]) for param in params}
            active = [param for param in group["params"] if param in with_grads]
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
                    measured = None
                    if any(spread_of(param) is not None for param in params):
                        measured = _measures(group, params)[:, None].repeat(1, 2)
                    lists, arguments = self._lists(params), (norms[kind], *options)
                    self._apply(self.multi_tensor_novograd, lists, *arguments, measured=measured)
