"""What apex's optimizers share. Their state keeps apex's layout, so checkpoints move both ways."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Dict, Iterable, Iterator

import torch
from torch import Tensor

from opkiln._frameworks import amp_c
from opkiln.torch._optim.base import is_captured, quiet_state_cast, refuse_captured_start
from opkiln.torch._optim.partition import Partitioned
from opkiln.torch._optim.shards import is_distributed, local, local_grad, spread_of, total_norm

from ..multi_tensor_apply import multi_tensor_applier

Group = Dict[str, Any]


def by_device(params: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Those with gradients. One call takes any mix of dtypes, but one device and one sharding."""
    batches: dict[Any, list[Tensor]] = {}
    for param in params:
        if param.grad is not None:
            if param.grad.is_sparse:
                raise RuntimeError("apex's fused optimizers do not support sparse gradients")
            batches.setdefault((param.device, spread_of(param)), []).append(param)
    return batches.values()


def next_step(group: Group) -> Any:
    """apex counts steps for a whole group."""
    if group["bias_correction"] and any(map(is_captured, group["params"][:1])):
        raise RuntimeError(
            "each replay of this CUDA graph would repeat one step's bias correction; use"
            " FusedAdam with capturable=True, or FusedMixedPrecisionLamb"
        )
    group["step"] = group.get("step", 0) + 1
    return group["step"]


class FusedOptimizer(torch.optim.Optimizer):
    _state_keys: tuple[str, ...] = ()
    _keeps_float32_state = False

    def __init__(
        self, params: Any, set_grad_none: bool, amsgrad: bool = False, **defaults: Any
    ) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support AMSGrad")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        device = next((param.device for param in self._all_params()), "cpu")
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

    def __getstate__(self) -> dict[str, Any]:
        """torch's would also drop our attributes. Only hooks and schedulers' wrappers must go."""
        dropped = "step", "_optimizer_"
        return {name: value for name, value in vars(self).items() if not name.startswith(dropped)}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is None and not self.set_grad_none:
            super().zero_grad()  # As in apex. Since torch 2 this sets None too.
        else:
            super().zero_grad(set_to_none is None or set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._run(closure, self._step)

    def _step(self) -> None:
        raise NotImplementedError

    def _run(self, closure: Callable[[], Any] | None, step: Callable[[], None]) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            step()
        return loss

    def _all_params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _lists(self, params: list[Tensor]) -> list[list[Any]]:
        """This rank's gradients, parameters and each kind of state, which starts as zeros."""
        states = [self.state[param] for param in params]
        dtype = torch.float32 if self._keeps_float32_state else None
        for key in self._state_keys:
            for param, state in zip(params, states):
                if state.get(key) is None:
                    refuse_captured_start(param)
                    state[key] = torch.zeros_like(param, dtype=dtype)
        columns = [params, *([state[key] for state in states] for key in self._state_keys)]
        if not any(map(is_distributed, params)):
            return [[param.grad for param in params], *map(list, columns)]
        return [
            [local_grad(param) for param in params],
            *([local(it, param, "state") for it, param in zip(each, params)] for each in columns),
        ]

    def _apply(self, function: Any, lists: list[list[Any]], *arguments: Any, **ours: Any) -> Any:
        """Users replace the functions with their own, so `ours` are passed only if not None."""
        flag = self._dummy_overflow_buf.to(lists[0][0].device)
        ours = {name: value for name, value in ours.items() if value is not None}
        return multi_tensor_applier(functools.partial(function, **ours), flag, lists, *arguments)

    def _loss_scale(self, scaler: Any) -> Tensor:
        """By which the gradients are still scaled. Sets the flag if one of them overflowed."""
        flag = self._dummy_overflow_buf
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scaler is not None:
            progress = scaler._per_optimizer_states[id(self)]
            if progress["stage"].name != "UNSCALED":
                scaler._check_inf_per_device(self)
                scale = scaler._get_scale_async()
            found_inf = sum(it.to(flag.device) for it in progress["found_inf_per_device"].values())
        if isinstance(found_inf, Tensor):
            flag.copy_(found_inf != 0)
        else:
            flag.zero_()
        return torch.ones(1, device=flag.device) if scale is None else scale.to(flag.device)

    def _advance_on_device(self, group: Group) -> None:
        """Keeps `lr` and `step` as tensors, so that a CUDA graph can hold the step."""
        flag = self._dummy_overflow_buf
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=flag.device)
        step = torch.as_tensor(group.get("step", 0), dtype=torch.int32, device=flag.device)
        group["step"] = step.view(1).add_(flag == 0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes torch's checkpoints, which count steps for each parameter."""
        with quiet_state_cast(self._keeps_float32_state):
            super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"]):
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            for param, number in zip(group["params"], saved_group["params"]):
                saved = state_dict["state"].get(number, {})
                if "step" in saved and "step" not in saved_group:
                    group["step"] = max(int(group.get("step", 0)), int(saved["step"]))
                # torch has rounded them to the parameter's dtype.
                if self._keeps_float32_state and param.dtype != torch.float32:
                    for key in saved.keys() & self._state_keys:
                        self.state[param][key] = saved[key].to(param.device, torch.float32)


class LayerwiseOptimizer(Partitioned, FusedOptimizer):
    """LAMB and NovoGrad, which need the norms of whole tensors, and LAMB that of all gradients."""

    def __init__(self, params: Any, *arguments: Any, shard_group: Any, **defaults: Any) -> None:
        super().__init__(params, *arguments, **defaults)
        self._set_shard_group(shard_group)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._partition_state()}

    def _require_whole_tensors(self) -> None:
        partition = self._find_partition()
        if (partition.fsdp or partition.hides_tensors) and self._shard_group is not False:
            raise RuntimeError(
                f"{type(self).__name__} needs each tensor's norm, but FSDP1 gives it pieces. Use"
                " fully_shard, or opkiln.torch.LAMB. To go by the pieces' norms, as apex does,"
                " pass shard_group=False."
            )

    def _clipping(self, always_adapts: bool) -> tuple[Tensor, float]:
        """The norm of all groups and ranks, and its limit. Sets the flag if it is not finite."""
        if always_adapts or any(group["weight_decay"] for group in self.param_groups):
            self._require_whole_tensors()
        flag, limit = self._dummy_overflow_buf, self.defaults["max_grad_norm"]
        limit = math.inf if limit is None else limit
        norms = []
        for params in by_device(self._all_params()):
            grads = [local_grad(param) for param in params]
            norms.append((self._apply(amp_c.multi_tensor_l2norm, [grads])[0], spread_of(params[0])))
        total, partition = total_norm(norms) if norms else torch.zeros(1), self._find_partition()
        if limit < math.inf:
            total = partition.whole_norm(total)
        if partition.ranks or any(spread is not None for _, spread in norms):
            flag.masked_fill_(~total.isfinite().to(flag.device), 1)
        return total, limit


def layerwise_options(group: Group) -> tuple[Any, ...]:
    """The arguments that amp_C's LAMB and NovoGrad begin with."""
    names = "eps", "step", "bias_correction", "weight_decay", "grad_averaging"
    return (group["lr"], *group["betas"], *(group[name] for name in names))
