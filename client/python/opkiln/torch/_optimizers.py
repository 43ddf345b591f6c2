"""Optimizers with torch.optim's arguments and state. docs/optimizers.md has the formulas.

`foreach` and `fused` choose among torch's implementations. Here they only keep checkpoints alike.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._fused_calls import Call, run, run_all
from ._fused_optimizer import Bucket, FusedOptimizer, Group, Params, Rate

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


def _betas(group: Group) -> dict[str, float]:
    return {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}


class Adam(FusedOptimizer):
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
    ) -> None:
        super().__init__(
            params,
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
            master_weights=master_weights,
        )

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.group
        return self._new_call(
            "adam",
            bucket,
            {**_MOMENTS, "max_v": "max_exp_avg_sq"} if group["amsgrad"] else _MOMENTS,
            **_betas(group),
            eps=group["eps"],
            adamw=group["decoupled_weight_decay"],
            bias_correction=group.get("bias_correction", True),
        )


class AdamW(Adam):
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


class SGD(FusedOptimizer):
    """torch.optim.SGD."""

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
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            master_weights=master_weights,
        )

    def _step(self, buckets: list[Bucket]) -> None:
        # A buffer starts as the gradient, so a parameter's first step is a call of its own.
        parts, starters = [], []
        for bucket in buckets:
            has_buffers = bucket.group["momentum"] != 0
            states = [self.state[param] for param in bucket.params] if has_buffers else []
            started = ["momentum_buffer" in state for state in states]
            if all(started):
                parts.append(bucket)
                continue
            new = bucket.only([index for index, it in enumerate(started) if not it])
            old = bucket.only([index for index, it in enumerate(started) if it])
            parts += [new, old] if old.params else [new]
            starters += new.params
        found_inf = getattr(self, "found_inf", None)
        if starters and found_inf is not None and found_inf.item():
            return
        try:
            super()._step(parts)
        except Exception:
            for param in starters:
                self.state[param].pop("momentum_buffer", None)
            raise

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.group
        has_buffers = bool(group["momentum"] != 0)
        return self._new_call(
            "sgd",
            bucket,
            {"m": "momentum_buffer"} if has_buffers else {},
            momentum=group["momentum"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            first_step=has_buffers and "momentum_buffer" not in self.state[bucket.params[0]],
        )


class Adagrad(FusedOptimizer):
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
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
            master_weights=master_weights,
        )
        # torch's class expects state for every parameter in a checkpoint.
        for group in self.param_groups:
            for param in group["params"]:
                for key in ("step", "sum"):
                    self.state[param][key] = self._new_state(group, param, key)

    def share_memory(self) -> None:
        for state in self.state.values():
            state["sum"].share_memory_()

    def _new_state(self, group: Group, param: Tensor, key: str) -> Tensor:
        state = super()._new_state(group, param, key)
        if key != "sum":
            return state
        start = group["initial_accumulator_value"]
        return state.fill_(complex(start, start) if state.is_complex() else start)

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.group
        return self._new_call(
            "adagrad", bucket, {"v": "sum"}, eps=group["eps"], lr_decay=group["lr_decay"]
        )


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
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            maximize=maximize,
            master_weights=master_weights,
        )

    def _call(self, bucket: Bucket) -> Call:
        return self._new_call("lion", bucket, {"m": "exp_avg"}, **_betas(bucket.group))


class LAMB(FusedOptimizer):
    """AdamW with each tensor's step scaled to its norm, and apex's defaults.

    Gradients are clipped to `max_grad_norm`, over all groups together, unless that is None.
    Groups without weight decay are not scaled unless `always_adapt` is set.
    """

    _counts_steps = True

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
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm is {max_grad_norm}, but must be positive or None")
        super().__init__(
            params,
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
            master_weights=master_weights,
        )

    def _step(self, buckets: list[Bucket]) -> None:
        calls = [self._call(bucket) for bucket in buckets]
        if any(bucket.group["max_grad_norm"] is not None for bucket in buckets):
            norms = [_grad_norm(call, bucket.device) for call, bucket in zip(calls, buckets)]
            total = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
            for call, bucket in zip(calls, buckets):
                if bucket.group["max_grad_norm"] is not None:
                    call.read["grad_norm"] = total.to(bucket.device)
                    call.options["max_grad_norm"] = bucket.group["max_grad_norm"]
        run_all(calls)

    def _call(self, bucket: Bucket) -> Call:
        group = bucket.group
        return self._new_call(
            "lamb",
            bucket,
            _MOMENTS,
            **_betas(group),
            eps=group["eps"],
            bias_correction=group["bias_correction"],
            grad_averaging=group["grad_averaging"],
            always_adapt=group["always_adapt"],
        )


def _grad_norm(call: Call, device: torch.device) -> Tensor:
    norm = torch.empty((), dtype=torch.float64, device=device)
    scaling = {"inv_scale": call.read["inv_scale"]} if "inv_scale" in call.read else {}
    run(Call("l2norm", {"total": norm}, {"x": call.read["g"], **scaling}, {}))
    return norm
