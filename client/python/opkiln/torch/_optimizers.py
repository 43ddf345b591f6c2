"""Optimizers with torch.optim's arguments and state. fused_optim.cpp has the formulas.

`foreach` and `fused` choose among torch's implementations. Here there is only one, but as in torch
`fused` moves loss scaling into the step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opkiln.torch._optim.base import FusedOptimizer, Params, Rate, has_master
from opkiln.torch._optim.buckets import MASTER, Bucket, Group
from opkiln.torch._optim.calls import Call, run, run_all
from opkiln.torch._optim.shards import combine

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


def _betas(group: Group) -> dict[str, float]:
    return {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}


class Adam(FusedOptimizer, torch.optim.Adam):
    """torch.optim.Adam. With `master_weights`, 16-bit parameters are updated through float32."""

    _counts_steps = True

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(
            params, defaults, fused, master_weights, max_grad_norm, stochastic_rounding
        )

    def _state_arguments(self, options: Group) -> dict[str, str]:
        return {**_MOMENTS, "max_v": "max_exp_avg_sq"} if options["amsgrad"] else _MOMENTS

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.options
        return self._new_call(
            "adam",
            bucket,
            **_betas(group),
            eps=group["eps"],
            adamw=group["decoupled_weight_decay"],
            bias_correction=group.get("bias_correction", True),
        )


class AdamW(Adam, torch.optim.AdamW):
    """torch.optim.AdamW. It takes Adam's keyword arguments."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class SGD(FusedOptimizer, torch.optim.SGD):
    """torch.optim.SGD."""

    _starts_apart = True  # A momentum buffer starts as the gradient.

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Rate = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and no dampening")
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(
            params, defaults, fused, master_weights, max_grad_norm, stochastic_rounding
        )

    def _state_arguments(self, options: Group) -> dict[str, str]:
        return {"m": "momentum_buffer"} if options["momentum"] != 0 else {}

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.options
        return self._new_call(
            "sgd",
            bucket,
            momentum=group["momentum"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            first_step=bucket.kind.is_starting,
        )


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """torch.optim.Adagrad."""

    _counts_steps = True

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        super().__init__(
            params, defaults, fused, master_weights, max_grad_norm, stochastic_rounding
        )
        # torch's class expects state for every parameter in a checkpoint.
        for group in self.param_groups:
            for param in group["params"]:
                # A distributed checkpoint is loaded only into the state that exists.
                masters = [MASTER] if has_master(group, param) else []
                for key in ("step", "sum", *masters):
                    self.state[param][key] = self._new_state(group, param, key)

    def _new_state(self, group: Group, param: Tensor, key: str) -> Tensor:
        state = super()._new_state(group, param, key)
        if key != "sum":
            return state
        start = group["initial_accumulator_value"]
        return state.fill_(complex(start, start) if state.is_complex() else start)

    def _state_arguments(self, options: Group) -> dict[str, str]:
        return {"v": "sum"}

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.options
        return self._new_call("adagrad", bucket, eps=group["eps"], lr_decay=group["lr_decay"])


class Lion(FusedOptimizer):
    """Steps by the sign of a blend of the gradient and its average."""

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            maximize=maximize,
        )
        super().__init__(
            params, defaults, fused, master_weights, max_grad_norm, stochastic_rounding
        )

    def _state_arguments(self, options: Group) -> dict[str, str]:
        return {"m": "exp_avg"}

    def _call(self, bucket: Bucket) -> Call:
        return self._new_call("lion", bucket, **_betas(bucket.options))


class LAMB(FusedOptimizer):
    """AdamW with each tensor's step scaled to its norm, and apex's defaults.

    Gradients are clipped to `max_grad_norm`, over all groups together, unless that is None.
    Groups without weight decay are not scaled unless `always_adapt` is set.
    """

    _counts_steps = True
    _norm_argument, _limit_argument = "grad_norm", "max_grad_norm"

    def __init__(
        self,
        params: Params,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        always_adapt: bool = False,
        maximize: bool = False,
        capturable: bool = False,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            bias_correction=bias_correction,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
            always_adapt=always_adapt,
            maximize=maximize,
            capturable=capturable,
        )
        super().__init__(
            params, defaults, fused, master_weights, max_grad_norm, stochastic_rounding
        )

    def _state_arguments(self, options: Group) -> dict[str, str]:
        return _MOMENTS

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.options
        return self._new_call(
            "lamb",
            bucket,
            **_betas(group),
            eps=group["eps"],
            bias_correction=group["bias_correction"],
            grad_averaging=group["grad_averaging"],
            always_adapt=group["always_adapt"],
        )

    def _run(self, buckets: list[Bucket], calls: list[Call]) -> None:
        self._clip(buckets, calls)
        for (options, kind, tensors, _), call in zip(buckets, calls):
            if kind.spread is not None and (options["weight_decay"] or options["always_adapt"]):
                # A trust ratio is the whole tensor's, so a first call only measures the shards.
                shape = len(tensors["param"]), 2
                squares = torch.zeros(shape, dtype=torch.float64, device=kind.device)
                run(call._replace(written={**call.written, "_squares_to": squares}))
                call.read["_squares"] = combine(squares, kind.spread)
        run_all(calls)
