"""What the optimizers share: state, master weights, clipping, loss scaling and checkpoints."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable, Tuple, Union

import torch
from torch import Tensor

from opkiln.torch._optim.buckets import MASTER, NARROW, Bucket, Group, Kind, Needs, sort_into_kinds
from opkiln.torch._optim.calls import Call, is_recorded, run, run_all
from opkiln.torch._optim.checkpoints import OPTIONAL, extend_load_planner
from opkiln.torch._optim.partition import Partitioned
from opkiln.torch._optim.shards import local, local_grad, shard_number, total_norm
from opkiln.torch._optim.step_plan import StepPlan
from opkiln.torch._support import is_capturing, is_compiling

Params = Union[Iterable[Tensor], Iterable[Group], Iterable[Tuple[str, Tensor]]]
Rate = Union[float, Tensor]

# An odd number near 2^32 over the golden ratio, whose multiples lie far apart.
_SALTS_PER_SHARD = 0x9E3779B1


def has_master(group: Group, param: Tensor) -> bool:
    return bool(group.get("master_weights")) and param.dtype in NARROW


def _dense(state: Tensor) -> Tensor:
    """After sparse gradients, torch's momentum buffer is sparse too."""
    return state.to_dense() if state.is_sparse else state


def _new_step(count: float, device: torch.device | str) -> Tensor:
    return torch.full((), count, dtype=torch.float32, device=device)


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
    if options.get("dampening", 0) != options.get("dampening", 0):
        raise ValueError("dampening is nan, but must be a number")
    limit = options["max_grad_norm"]
    if limit is not None and not limit > 0:
        raise ValueError(f"max_grad_norm is {limit}, but must be positive or None")


def is_captured(param: Tensor) -> bool:
    return param.is_cuda and not is_compiling() and is_capturing()


def refuse_captured_start(param: Tensor) -> None:
    if is_captured(param):
        raise RuntimeError(
            "each replay of this CUDA graph would start the optimizer's state afresh; take one"
            " step, with gradients for all parameters, before you capture it"
        )


def quiet_state_cast(is_undone: bool) -> Any:
    """This only silences a warning about the cast, which older versions make regardless."""
    preserving = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
    return preserving() if is_undone else contextlib.nullcontext()


class FusedOptimizer(Partitioned, torch.optim.Optimizer):
    """A subclass turns each bucket of parameters into a call of fused_optim.

    Those that stand in for a class of torch's also derive from it, but skip its constructor.
    """

    _counts_steps = False
    _starts_apart = False
    _norm_argument, _limit_argument = "_grad_norm", "_max_grad_norm"
    _plan: StepPlan | None = None
    # The options that torch's classes lack, for groups that do not name their own.
    _own_defaults: Group = {"max_grad_norm": None, "stochastic_rounding": False}  # noqa: RUF012

    def __init__(self, arguments: dict[str, Any], *, unrecorded: Iterable[str] = ()) -> None:
        """Takes the `locals()` of a subclass's constructor, whose arguments become the defaults."""
        _check_options(arguments)
        left_out = {"self", "__class__", "params", "shard_group", *unrecorded}
        # A checkpoint without our options has exactly the keys of torch's.
        left_out.update(name for name in OPTIONAL if not arguments[name])
        defaults = {name: value for name, value in arguments.items() if name not in left_out}
        torch.optim.Optimizer.__init__(self, arguments["params"], defaults)
        self._own_defaults = {name: arguments[name] for name in (*self._own_defaults, "fused")}
        self._set_shard_group(arguments["shard_group"])
        # torch.compile replays writes to a dict, but drops those to an optimizer's attributes.
        self._measured: dict[str, Tensor] = {}

    def _unscales_itself(self) -> bool:
        """GradScaler then leaves unscaling and skipping to step(), which need not synchronise."""
        if torch.__version__.startswith("1."):
            return False  # Its scaler has another protocol.
        # The scaler refuses to unscale float16 gradients itself.
        dtypes = {param.dtype for param in self._all_params()}
        return bool(self._own_defaults.get("fused")) or torch.float16 in dtypes

    # Decided when first asked, as the model may be cast after this is made. Users may assign it.
    _step_supports_amp_scaling: Any = functools.cached_property(_unscales_itself)

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all gradients before clipping, at the last step with a `max_grad_norm`."""
        return self._measured.get("grad_norm")

    @grad_norm.setter
    def grad_norm(self, norm: Any) -> None:
        """Trainers keep their own norm under this name."""
        self._measured["grad_norm"] = norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [{**self._own_defaults, **self.defaults, **group} for group in self.param_groups]
        needs = [self._needs(options) for options in groups]
        with torch.no_grad():
            if is_recorded():
                self._step(groups, needs, None)
            else:
                # A step that fails leaves no plan.
                plan, self._plan = self._plan, None
                if plan is None or not self._step(groups, needs, plan):
                    self._step(groups, needs, None)
                    plan = StepPlan(self.param_groups, self.state, needs)
                self._plan = plan
        return loss

    def _state_arguments(self, options: Group) -> dict[str, str]:
        """Maps the arguments of the op's function to the keys of the state that they take."""
        raise NotImplementedError

    def _call(self, bucket: Bucket) -> Call:
        raise NotImplementedError

    def _needs(self, options: Group) -> Needs:
        keys = tuple(self._state_arguments(options).values())
        at_random = bool(options["stochastic_rounding"])
        # As in torch, counters stay on the host unless only the GPU can know when they advance.
        may_skip = getattr(self, "found_inf", None) is not None
        return Needs(
            keys,
            self._starts_apart and len(keys) > 0,
            bool(options.get("master_weights")),
            at_random,
            self._counts_steps or at_random,
            bool(may_skip or options.get("capturable") or options.get("fused")),
        )

    def _step(self, groups: list[Group], needs: list[Needs], plan: StepPlan | None) -> bool:
        """False, with nothing done, if the plan is stale."""
        buckets: list[Bucket] = []
        started: list[tuple[Tensor, str]] = []
        try:
            if plan is None:
                for options, need in zip(groups, needs):
                    buckets += self._gather(options["params"], options, need, started)
            elif not self._follow(plan, groups, needs, buckets, started):
                return False
            calls = [self._call(bucket) for bucket in buckets]
            if any(options["max_grad_norm"] is not None for options in groups):
                self._clip(buckets, calls)
            if any(need.rounds_at_random for need in needs):
                self._add_salts(buckets, calls)
            found_inf = getattr(self, "found_inf", None)
            if not (started and found_inf is not None and found_inf.item()):
                self._run(buckets, calls)
                started = []
                if plan is not None:
                    plan.note_success()
        finally:
            # The state of a first step that was refused or skipped would hide that it is the first.
            for param, key in started:
                self.state[param].pop(key, None)
        return True

    def _follow(
        self,
        plan: StepPlan,
        groups: list[Group],
        needs: list[Needs],
        buckets: list[Bucket],
        started: list[tuple[Tensor, str]],
    ) -> bool:
        writes_grads = getattr(self, "grad_scale", None) is not None
        found = plan.follow(self.param_groups, self.state, needs, writes_grads)
        if found is None:
            return False
        columns = iter(found[1])
        for number, places, kind in found[0]:
            options = groups[number]
            if kind is None:
                params = [options["params"][place] for place in places]
                buckets += self._gather(params, options, needs[number], started)
            elif tensors := next(columns):
                where = options["params"], places
                buckets.append(Bucket(options, kind, tensors, plan.is_checked, where))
        return True

    def _gather(
        self, params: list[Tensor], options: Group, needs: Needs, started: list[tuple[Tensor, str]]
    ) -> list[Bucket]:
        buckets = []
        params = [param for param in params if param.grad is not None]
        for kind, places in sort_into_kinds(params, needs, self.state):
            members = [params[place] for place in places]
            started += [(param, needs.keys[0]) for param in members] if kind.is_starting else []
            tensors = self._lists(members, options, needs, kind)
            buckets.append(Bucket(options, kind, tensors, False, (params, places)))
        return buckets

    def _lists(
        self, params: list[Tensor], options: Group, needs: Needs, kind: Kind
    ) -> dict[str, Any]:
        """The local tensors of a bucket. State that is missing is made."""
        keys = needs.state_keys(kind.has_masters)
        states = [self.state[param] for param in params] if keys else []
        lists: dict[str, Any] = {"param": params}
        for key in keys:
            for param, state in zip(params, states):
                if state.get(key) is None:
                    refuse_captured_start(param)
                    state[key] = self._new_state(options, param, key)
            lists[key] = [state[key] for state in states]
        on_gpu = needs.counts_on_gpu and kind.device.type == "cuda"
        for index, step in enumerate(lists.get("step", [])):
            if step.is_cuda != on_gpu:
                moved = step.to(kind.device if on_gpu else "cpu")
                states[index]["step"] = lists["step"][index] = moved
        if kind.is_distributed:
            for key in [key for key in lists if key != "step"]:
                lists[key] = [local(it, param, key) for it, param in zip(lists[key], params)]
        grads = [local_grad(it) if kind.is_distributed else it.grad for it in params]
        return {**lists, "grad": grads}

    def _new_state(self, group: Group, param: Tensor, key: str) -> Tensor:
        if key == MASTER:
            return param.detach().float()
        if key == "step":
            return _new_step(0, "cpu")
        dtype = torch.float32 if has_master(group, param) else param.dtype
        return torch.zeros_like(param, dtype=dtype)

    def _run(self, buckets: list[Bucket], calls: list[Call]) -> None:
        run_all(calls)

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _add_salts(self, buckets: list[Bucket], calls: list[Call]) -> None:
        """Gives other random bits to each tensor of one size, and to each shard.

        Counting by size keeps a weight that two pipeline stages share equal in both.
        """
        counts: dict[int, int] = {}
        salts = {}
        for param in self._all_params():
            salts[id(param)] = counts[param.numel()] = counts.get(param.numel(), -1) + 1
        piece = self._find_partition().piece
        for bucket, call in zip(buckets, calls):
            first = ((piece << 12) + shard_number(bucket.kind.spread)) * _SALTS_PER_SHARD
            own = [first + salts[id(param)] for param in bucket.params()]
            call.read["_salts"] = torch.tensor(own, dtype=torch.int64, device="cpu")

    def _clip(self, buckets: list[Bucket], calls: list[Call]) -> None:
        """Gives the calls the norm of all groups' gradients, by which they scale what they read."""
        norms = []
        for bucket, call in zip(buckets, calls):
            norm = torch.empty((), dtype=torch.float64, device=bucket.kind.device)
            scaling = {"inv_scale": call.read["inv_scale"]} if "inv_scale" in call.read else {}
            read = {"x": call.read["g"], **scaling}
            run(Call("l2norm", {"total": norm}, read, {"_is_checked": bucket.is_checked}))
            norms.append((norm, bucket.kind.spread))
        own = total_norm(norms) if norms else torch.zeros((), dtype=torch.float64, device="cpu")
        self._measured["grad_norm"] = total = self._find_partition().whole_norm(own)
        for bucket, call in zip(buckets, calls):
            if bucket.options["max_grad_norm"] is not None:
                call.read[self._norm_argument] = total.to(bucket.kind.device)
                call.options[self._limit_argument] = bucket.options["max_grad_norm"]

    def _scaling(self, device: torch.device) -> dict[str, Tensor]:
        """What GradScaler has left on the optimizer for this step."""
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scaling = {} if found_inf is None else {"skip": found_inf.to(device)}
        if scale is not None:
            scaling["inv_scale"] = scale.to(device).double().reciprocal()
        return scaling

    def _new_call(self, function: str, bucket: Bucket, **numbers: float) -> Call:
        options, kind, tensors, is_checked, _ = bucket
        read = {"g": tensors["grad"], **self._scaling(kind.device)}
        written = {"p": tensors[MASTER if kind.has_masters else "param"]}
        if kind.has_masters:
            written["copy_to"], numbers["_follows_copy"] = tensors["param"], True
        if "step" in tensors:
            written["steps" if self._counts_steps else "_steps"] = tensors["step"]
            if kind.device.type == "cuda":
                self._check_capture(options)
        for argument, key in self._state_arguments(options).items():
            written[argument] = tensors[key]
        if "inv_scale" in read:
            written["unscaled_to"] = read["g"]
        lr = options["lr"]
        if isinstance(lr, Tensor):
            is_on_host = not lr.is_cuda and kind.device.type == "cuda"
            if is_on_host and not is_compiling() and is_capturing():
                raise RuntimeError(
                    "replays of this CUDA graph would not see changes to lr, which is a CPU tensor;"
                    " make it a GPU tensor, or a number if it never changes"
                )
            lr = lr.float() if lr.dtype in NARROW else lr
            read["lr_tensor"] = lr.to(kind.device) if lr.is_cuda else lr
        else:
            numbers["lr"] = lr
        numbers["weight_decay"] = float(options["weight_decay"])
        numbers["grad_multiplier"] = -1.0 if options["maximize"] else 1.0
        numbers["_stochastic"] = bool(options["stochastic_rounding"])
        numbers["_is_checked"] = is_checked
        return Call(function, written, read, numbers)

    def _check_capture(self, options: Group) -> None:
        if not is_compiling() and is_capturing() and not self._needs(options).counts_on_gpu:
            # A replay would repeat the number of the step that was captured.
            option = "capturable" if "capturable" in options else "fused"
            raise RuntimeError(f"pass {option}=True to capture this optimizer in a CUDA graph")

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint asks for this before it loads.
        extend_load_planner()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the checkpoints of torch's class of the same name, and of apex's."""
        earlier_groups, saved_groups = self.param_groups, state_dict["param_groups"]
        with quiet_state_cast(
            any(it.get("master_weights") for it in [*earlier_groups, *saved_groups])
        ):
            super().load_state_dict(state_dict)
        for group, earlier, saved_group in zip(self.param_groups, earlier_groups, saved_groups):
            for name in OPTIONAL:
                if name in earlier and name not in saved_group:
                    group[name] = earlier[name]
            if earlier.get("master_weights"):
                group["master_weights"] = True
            for param, number in zip(group["params"], saved_group["params"]):
                if has_master(group, param):
                    for key, saved in state_dict["state"].get(number, {}).items():
                        if key != "step" and isinstance(saved, Tensor):
                            wide = saved.to(param.device, torch.float32)
                            self.state[param][key] = _dense(wide)

    def __getstate__(self) -> dict[str, Any]:
        ours = {"_own_defaults": self._own_defaults, **self._partition_state()}
        return {**super().__getstate__(), **ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)
        self._measured = {}
        # An optimizer that an earlier release pickled has these only among its own defaults.
        self.defaults.update(
            (it, on) for it, on in self._own_defaults.items() if on and it in OPTIONAL
        )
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
                if own and (self._counts_steps or "step" in own):
                    on_device = group.get("capturable") or group.get("fused")
                    count = float(own.get("step", group_step))
                    own["step"] = _new_step(count, param.device if on_device else "cpu")
