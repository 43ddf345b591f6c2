"""A step reuses what it learnt of its tensors. No change between steps may go unnoticed."""

import copy
import random
import weakref

import opkiln.torch
import pytest
import torch
from support.numerics import assert_close
from support.optimizers import (
    assert_alike,
    every_class,
    make,
    make_params,
    params_of,
    reference,
    set_grads,
    train,
    values,
)

SHAPE = (4, 4)


def numbers(dice, like):
    return (
        torch.tensor([dice.uniform(0.5, 1) for _ in range(like.numel())]).view(like.shape).to(like)
    )


def with_gaps(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def transposed(tensor):
    return tensor.t().contiguous().t()


class Run:
    """One optimizer. Two with one seed get the same changes, which are the `change_` methods."""

    def __init__(self, kind, options, place, seed):
        self.dice, self.place, self.retired = random.Random(seed), place, []
        groups = [{"params": [self.new_param() for _ in range(3)]} for _ in range(2)]
        self.optimizer = kind(groups, lr=0.01, foreach=False, **options)
        self.grad_forms, self.absence = {}, seed % 2 / 4

    def new_param(self):
        return numbers(self.dice, torch.empty(SHAPE, dtype=torch.float64, device=self.place))

    def retire(self, tensor):
        """Memory that is no longer the optimizer's must be neither read nor written."""
        if not any(param.data_ptr() == tensor.data_ptr() for param in params_of(self.optimizer)):
            self.retired.append(tensor.fill_(1e6))

    def change_data(self, group, param, state):
        old = param.data
        param.data = self.dice.choice([torch.clone, with_gaps, lambda it: transposed(it).clone()])(
            old
        )
        self.retire(old)

    def change_strides_in_place(self, group, param, state):
        self.dice.choice([param, *(it for it in state.values() if it.dim())]).t_()

    def change_dtype(self, group, param, state):
        dtype = torch.float32 if param.dtype == torch.float64 else torch.float64
        param.grad = None
        for tensor in [param, *(it for it in state.values() if it.dim())]:
            tensor.data = tensor.data.to(dtype)

    def change_storage(self, group, param, state):
        param.share_memory_()

    def change_state_tensor(self, group, param, state):
        if state:
            key = self.dice.choice(sorted(state))
            old, way = state[key].data, self.dice.randrange(3)
            if way == 0:
                state[key] = old + 1
            elif way == 1:
                state[key].data = old + 1
            else:
                state[key].set_(old + 1)
            self.retire(old)

    def change_state_dict(self, group, param, state):
        if state:
            del self.optimizer.state[param]
            self.optimizer.state[param] = {key: value + 1 for key, value in state.items()}

    def change_to_no_state(self, group, param, state):
        self.optimizer.state.pop(param, None)

    def change_by_loading(self, group, param, state):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        for tensor in state.values():
            self.retire(tensor)

    def change_options(self, group, param, state):
        group.update(lr=self.dice.uniform(0, 0.02), maximize=self.dice.random() < 0.5)
        if "momentum" in group:
            group["momentum"] = self.dice.choice([0, 0.5])
        elif group["amsgrad"]:
            group["amsgrad"] = False

    def change_groups(self, group, param, state):
        if len(self.optimizer.param_groups) < 4:
            self.optimizer.add_param_group({"params": [self.new_param()], "lr": 0.02})
        else:
            for gone in self.optimizer.param_groups.pop(0)["params"]:
                self.optimizer.state.pop(gone, None)

    def change_order(self, group, param, state):
        self.dice.shuffle(self.dice.choice([group["params"], self.optimizer.param_groups]))

    def change_membership(self, group, param, state):
        if len(group["params"]) > 1:
            self.optimizer.param_groups[0]["params"].append(group["params"].pop())
            self.optimizer.state.pop(self.optimizer.param_groups[0]["params"][-1], None)

    def change_param(self, group, param, state):
        self.optimizer.state.pop(group["params"][0], None)
        group["params"][0] = self.new_param()

    def change_to_tied(self, group, param, state):
        other = self.dice.choice(group["params"])
        if other.dtype == param.dtype:
            param.data = other.data

    def change_gradient(self, group, param, state):
        forms = [
            lambda _: None,
            transposed,
            with_gaps,
            lambda it: it[:1].expand(SHAPE),
            torch._neg_view,
        ]
        self.grad_forms[param] = self.dice.choice([*forms, *[torch.clone] * 3])

    def change(self):
        name = self.dice.choice([name for name in dir(self) if name.startswith("change_")])
        group = self.dice.choice(self.optimizer.param_groups)
        param = self.dice.choice(group["params"])
        getattr(self, name)(group, param, self.optimizer.state.get(param, {}))
        return name

    def step(self):
        for param in params_of(self.optimizer):
            if param.grad is not None and param.grad.is_contiguous():
                self.retire(param.grad)
            param.grad = self.grad_forms.get(param, torch.clone)(numbers(self.dice, param))
            if self.dice.random() < self.absence:
                param.grad = None
        self.optimizer.step()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", dict(amsgrad=True, weight_decay=0)), ("SGD", dict(momentum=0.5))],
)
def test_a_plan_is_never_stale(place, name, options, seed):
    runs = [
        Run(getattr(module, name), options, place, seed) for module in (opkiln.torch, torch.optim)
    ]
    ours, theirs = (run.optimizer for run in runs)
    changes, planned = [], 0
    for _ in range(20):
        (change,) = {run.change() for run in runs}
        changes.append(change)
        # The third step after a change is the first that trusts its plan fully.
        for _ in range(3):
            for run in runs:
                run.step()
        planned += ours._plan.is_checked
        for param, other in zip(params_of(ours), params_of(theirs), strict=True):
            assert_close(values(param), values(other), "float32", scale=5, what=str(changes))
            for key, wanted in theirs.state.get(other, {}).items():
                found = ours.state[param][key]
                assert_close(values(found), values(wanted), "float32", scale=5, what=str(changes))
    assert all((tensor == 1e6).all() for tensor in runs[0].retired), changes
    # Tied parameters are never planned, and a first gradient may come at any step.
    assert planned >= [*changes, "change_to_tied"].index("change_to_tied") * (1 - seed % 2)


@every_class
def test_a_planned_step_gathers_only_the_tensors_that_need_copies(name, options, monkeypatch):
    optimizer, gathered = make(opkiln.torch, name, options, make_params("cpu")), []
    odd, gather = params_of(optimizer)[0], optimizer._gather
    for seed in (0, 2, 4, 6):
        set_grads(optimizer, seed)
        odd.grad = transposed(odd.grad)
        optimizer.step()
        if seed == 0:
            spy = lambda params, *rest: gathered.extend(params) or gather(params, *rest)  # noqa: E731
            monkeypatch.setattr(optimizer, "_gather", spy)
    assert [param is odd for param in gathered] == [True] * 3


def test_a_plan_outlasts_gradients_that_come_and_go_and_checks_each_newcomer(place):
    optimizer = train(make(opkiln.torch, "AdamW", {}, make_params(place)), [0, 1])
    plan = optimizer._plan
    assert_alike(train(optimizer, range(2, 6)), reference("AdamW", {}, range(6)))
    assert optimizer._plan is plan and plan.is_checked
    optimizer.state[params_of(optimizer)[1]]["exp_avg"] = torch.zeros(4, device=place)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(optimizer, [1, 3, 5])
    with pytest.raises(ValueError, match="must have as many elements"):
        train(optimizer, [6])


def test_a_plan_keeps_no_tensor_alive():
    optimizer = train(make(opkiln.torch, "AdamW", {}, make_params("cpu")), [0, 2, 4])
    param = params_of(optimizer)[0]
    watched = [weakref.ref(it) for it in (param, param.grad, *optimizer.state[param].values())]
    del optimizer.state[param], optimizer.param_groups[0]["params"][0], param
    assert [each() for each in watched] == [None] * 5


@pytest.mark.parametrize("fault", ["freed", "gradient is state", "rate"])
def test_a_planned_step_refuses_before_it_writes(place, fault):
    optimizer = train(make(opkiln.torch, "AdamW", {}, make_params(place)), [0, 2, 4])
    first, *_, last = params_of(optimizer)
    before, moment = first.clone(), optimizer.state[last]["exp_avg"]
    if fault == "freed":
        moment.untyped_storage().resize_(0)
    elif fault == "rate":
        optimizer.param_groups[1]["lr"] = float("nan")
    else:
        last.grad = moment
    with pytest.raises(ValueError, match=r"no storage|share memory|'lr' is nan"):
        optimizer.step()
    assert torch.equal(first, before)


def test_autograd_notices_a_planned_step(place):
    optimizer = train(make(opkiln.torch, "SGD", {}, make_params(place)), [0, 2, 4])
    loss = params_of(optimizer)[0].square().sum()
    train(optimizer, [6])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
