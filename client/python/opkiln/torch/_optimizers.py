"""Optimizers with torch.optim's arguments and state. fused_optim.cpp has the formulas.

`foreach` and `fused` choose among torch's implementations. Here there is only one, but as in torch
`fused` moves loss scaling into the step. `shard_group` is the process group whose ranks hold
different parts of the model, where clipping cannot find it, or False to clip by this rank's norm.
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
        shard_group: Any = None,
    ) -> None:
        super().__init__(locals())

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
        shard_group: Any = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(locals())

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
        shard_group: Any = None,
    ) -> None:
        super().__init__(locals())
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
        shard_group: Any = None,
    ) -> None:
        super().__init__(locals(), unrecorded=["fused"])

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
        shard_group: Any = None,
    ) -> None:
        super().__init__(locals(), unrecorded=["fused"])
        # Even None is recorded, since it is not the default.
        for group in (self.defaults, *self.param_groups):
            group.setdefault("max_grad_norm", max_grad_norm)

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
        """A trust ratio is the whole tensor's, so a first call only measures the shards."""
        partition = self._find_partition()
        adapts = any(map(_adapts, self.param_groups))
        if adapts and partition.hides_tensors:
            raise RuntimeError(
                "LAMB needs each tensor's norm. Under FSDP1, pass use_orig_params=True to FSDP and"
                " shard all of this optimizer's parameters over one group, or use fully_shard"
            )
        if adapts and partition.fsdp is not None:
            # A rank has gradients only for its own shards, so ranks exchange one table for all.
            rows = {id(param): row for row, param in enumerate(self._all_params())}
            places = [[rows[id(param)] for param in bucket.params()] for bucket in buckets]
            table = torch.zeros(len(rows), 2, dtype=torch.float64, device=partition.fsdp.device)
            for own, bucket, call in zip(places, buckets, calls):
                table[own] = _squares(bucket, call).to(table.device)
            table = partition.fsdp.sum(table)
            for own, bucket, call in zip(places, buckets, calls):
                call.read["_squares"] = table[own].to(bucket.kind.device)
        for bucket, call in zip(buckets, calls):
            if bucket.kind.spread is not None and _adapts(bucket.options):
                call.read["_squares"] = combine(_squares(bucket, call), bucket.kind.spread)
        run_all(calls)


def _adapts(group: Group) -> bool:
    return bool(group.get("weight_decay") or group.get("always_adapt"))


def _squares(bucket: Bucket, call: Call) -> Tensor:
    """The sums of squares of each shard of a parameter, and of its update."""
    shape = len(bucket.tensors["param"]), 2
    squares = torch.zeros(shape, dtype=torch.float64, device=bucket.kind.device)
    run(call._replace(written={**call.written, "_squares_to": squares}))
    return squares
