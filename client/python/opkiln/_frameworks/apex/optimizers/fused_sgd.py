from __future__ import annotations

from typing import Any

from opkiln._frameworks import amp_c

from ._base import FusedOptimizer, by_device


class FusedSGD(FusedOptimizer):
    _state_keys = ("momentum_buffer",)

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if min(lr, momentum, weight_decay) < 0:
            raise ValueError("lr, momentum and weight_decay must each be at least 0")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum, and no dampening")
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, set_grad_none, False, **defaults, nesterov=nesterov)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.multi_tensor_sgd = amp_c.multi_tensor_sgd

    def _step(self) -> None:
        for group in self.param_groups:
            names = "weight_decay", "momentum", "dampening", "lr", "nesterov"
            options = [group[name] for name in names]
            batches: dict[tuple[Any, bool], list[Any]] = {}
            for params in by_device(group["params"]):
                for param in params:
                    is_first = self.state[param].get("momentum_buffer") is None
                    batches.setdefault((param.device, is_first), []).append(param)
            for (_, is_first), params in batches.items():
                arguments = *options, is_first, self.wd_after_momentum, 1.0
                self._apply(self.multi_tensor_sgd, self._lists(params), *arguments)
