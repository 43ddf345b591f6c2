"""What the optimizers share: grouping, state, master weights, loss scaling and checkpoints."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict, Iterable, NamedTuple, Tuple, Union

import torch
from torch import Tensor

from ._fused_calls import Call, run_all
from ._support import is_capturing, is_compiling

Group = Dict[str, Any]
Params = Union[Iterable[Tensor], Iterable[Group], Iterable[Tuple[str, Tensor]]]
Rate = Union[float, Tensor]

_MASTER = "master_param"
_NARROW = (torch.float16, torch.bfloat16)


class Bucket(NamedTuple):
    """Parameters of one group and device that have gradients, and all have masters or none."""

    group: Group
    device: torch.device
    has_masters: bool
    params: list[Tensor]
    grads: list[Tensor]

    def only(self, indices: list[int]) -> Bucket:
        params, grads = [self.params[i] for i in indices], [self.grads[i] for i in indices]
        return Bucket(self.group, self.device, self.has_masters, params, grads)


def _has_master(group: Group, param: Tensor) -> bool:
    return bool(group["master_weights"]) and param.dtype in _NARROW


def _buckets_of(group: Group) -> list[Bucket]:
    """A step on a GPU is bound by the host, so the usual group passes in a few tight loops."""
    params = group["params"]
    grads = [param.grad for param in params]
    if [grad for grad in grads if grad is None]:
        params = [param for param, grad in zip(params, grads) if grad is not None]
        grads = [grad for grad in grads if grad is not None]
    if not params:
        return []
    whole = Bucket(group, params[0].device, _has_master(group, params[0]), params, grads)
    if len({param.device for param in params}) == 1 and (
        not group["master_weights"] or len({param.dtype in _NARROW for param in params}) == 1
    ):
        return [whole]
    kinds: dict[tuple[torch.device, bool], list[int]] = {}
    for index, param in enumerate(params):
        kinds.setdefault((param.device, _has_master(group, param)), []).append(index)
    return [Bucket(group, *kind, params, grads).only(indices) for kind, indices in kinds.items()]


def _dense(state: Tensor) -> Tensor:
    """After sparse gradients, torch's momentum buffer is sparse too."""
    return state.to_dense() if state.is_sparse else state


def _new_step(count: float, device: torch.device | str) -> Tensor:
    return torch.full((), count, dtype=torch.float32, device=device)


def _counts_on_gpu(bucket: Bucket, may_skip: bool) -> bool:
    """As in torch, counters stay on the host unless only the GPU can know when they advance."""
    if bucket.device.type != "cuda":
        return False
    if may_skip or bucket.group.get("capturable") or bucket.group.get("fused"):
        return True
    if not is_compiling() and is_capturing():
        # A replay would repeat the number of the step that was captured.
        option = "capturable" if "capturable" in bucket.group else "fused"
        raise RuntimeError(f"pass {option}=True to capture this optimizer in a CUDA graph")
    return False


def _check_options(options: Group) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value"):
        value = options.get(name, 0)
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"a tensor {name} must have one element, not {value.numel()}")
        if not value >= 0:
            raise ValueError(f"{name} is {value}, but must be at least 0")
    betas = options.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas}, but must be two numbers, at least 0 and less than 1")
    if options.get("differentiable"):
        raise ValueError("a fused step is not differentiable; use the class in torch.optim")


def quiet_state_cast(is_undone: bool) -> Any:
    """This only silences a warning about the cast, which older versions make regardless."""
    preserving = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
    return preserving() if is_undone else contextlib.nullcontext()


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass turns each bucket of parameters into a call of fused_optim."""

    # GradScaler then leaves unscaling and skipping to step(), which needs no synchronisation.
    # Before torch 2 it did so through another protocol.
    _step_supports_amp_scaling = not torch.__version__.startswith("1.")
    _counts_steps = False
    _masters_may_be_stale = False

    def __init__(self, params: Params, **defaults: Any) -> None:
        _check_options(defaults)
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._masters_may_be_stale:
                self._follow_params()
            self._step([each for group in self.param_groups for each in _buckets_of(group)])
        return loss

    def _step(self, buckets: list[Bucket]) -> None:
        run_all([self._call(bucket) for bucket in buckets])

    def _call(self, bucket: Bucket) -> Call:
        raise NotImplementedError

    def _new_state(self, group: Group, param: Tensor, key: str) -> Tensor:
        if key == _MASTER:
            return param.detach().float()
        if key == "step":
            return _new_step(0, "cpu")
        dtype = torch.float32 if _has_master(group, param) else param.dtype
        return torch.zeros_like(param, dtype=dtype)

    def _scaling(self, device: torch.device) -> dict[str, Tensor]:
        """What GradScaler has left on the optimizer for this step."""
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scaling = {} if found_inf is None else {"skip": found_inf.to(device)}
        if scale is not None:
            scaling["inv_scale"] = scale.to(device).double().reciprocal()
        return scaling

    def _new_call(
        self, function: str, bucket: Bucket, state_keys: dict[str, str], **options: float
    ) -> Call:
        """`state_keys` maps the function's arguments to the state that they take."""
        group, device, has_masters, params, grads = bucket
        state_of = self.state
        states = [state_of[param] for param in params] if state_keys or has_masters else []

        def column(key: str) -> list[Tensor]:
            tensors = [state[key] for state in states if key in state]
            if len(tensors) == len(states):
                return tensors
            for param, state in zip(params, states):
                if key not in state:
                    state[key] = self._new_state(group, param, key)
            return [state[key] for state in states]

        read: dict[str, Any] = {"g": grads, **self._scaling(device)}
        written = {"p": column(_MASTER), "copy_to": params} if has_masters else {"p": params}
        if self._counts_steps:
            written["steps"] = steps = column("step")
            on_gpu = _counts_on_gpu(bucket, may_skip="skip" in read)
            for index in [index for index, step in enumerate(steps) if step.is_cuda != on_gpu]:
                states[index]["step"] = steps[index] = steps[index].to(device if on_gpu else "cpu")
        written.update({argument: column(key) for argument, key in state_keys.items()})
        if "inv_scale" in read:
            written["unscaled_to"] = read["g"]
        if isinstance(group["lr"], Tensor):
            read["lr_tensor"] = group["lr"].to(device) if group["lr"].is_cuda else group["lr"]
        else:
            options["lr"] = group["lr"]
        options["weight_decay"] = float(group["weight_decay"])
        options["grad_multiplier"] = -1.0 if group["maximize"] else 1.0
        return Call(function, written, read, options)

    def _follow_params(self) -> None:
        """Replaces loaded masters where they do not round to their parameters.

        An optimizer without masters carries them through its checkpoints unchanged.
        """
        for group in self.param_groups:
            for param in group["params"]:
                if param in self.state and _MASTER in self.state[param]:
                    master = self.state[param][_MASTER]
                    agrees = master.to(param.dtype) == param
                    master.copy_(torch.where(agrees, master, param.to(master.dtype)))
        self._masters_may_be_stale = False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the checkpoints of torch's class of the same name, and of apex's."""
        keeps_float32 = self.defaults["master_weights"] or any(
            group.get("master_weights") for group in state_dict["param_groups"]
        )
        with quiet_state_cast(keeps_float32):
            super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"]):
            group["master_weights"] = group["master_weights"] or self.defaults["master_weights"]
            for param, number in zip(group["params"], saved_group["params"]):
                if _has_master(group, param):
                    for key, saved in state_dict["state"].get(number, {}).items():
                        if key != "step" and isinstance(saved, Tensor):
                            wide = saved.to(param.device, torch.float32)
                            self.state[param][key] = _dense(wide)
        self._masters_may_be_stale = keeps_float32

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            # apex counts steps for a whole group, and early torch in Python numbers.
            group_step = group.pop("step", 0)
            for param in group["params"]:
                own = self.state.get(param, {})
                for key, value in list(own.items()):
                    if value is None:
                        del own[key]
                    elif isinstance(value, Tensor):
                        own[key] = _dense(value)
                if own and self._counts_steps:
                    on_device = group.get("capturable") or group.get("fused")
                    count = float(own.get("step", group_step))
                    own["step"] = _new_step(count, param.device if on_device else "cpu")
