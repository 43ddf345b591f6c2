"""What trainers and checkpoint libraries take for granted of torch's optimizers."""

import warnings

import opkiln.torch
import pytest
import torch
from support.numerics import assert_close
from support.optimizers import (
    assert_alike,
    every_class,
    like_torch,
    make,
    make_params,
    params_of,
    random,
    reference,
    set_grads,
    train,
    values,
)


@like_torch
def test_an_optimizer_is_an_instance_of_torchs_and_has_its_groups(name, options):
    own = dict(max_grad_norm=1.0, stochastic_rounding=True)
    ours = make(opkiln.torch, name, options, make_params("cpu"), **own)
    assert isinstance(ours, getattr(torch.optim, name))
    assert (
        ours.state_dict()["param_groups"] == reference(name, options).state_dict()["param_groups"]
    )


@like_torch
@pytest.mark.parametrize("way", ["passed", "assigned"])
def test_groups_and_state_may_be_a_torch_optimizers(place, name, options, way):
    theirs = train(make(torch.optim, name, options, make_params(place)), [0])
    ours = getattr(opkiln.torch, name)(theirs.param_groups if way == "passed" else [torch.ones(1)])
    if way == "assigned":
        ours.param_groups = theirs.param_groups
    ours.state = theirs.state
    assert_alike(train(ours, [2, 4, 6]), reference(name, options, [0, 2, 4, 6]))


def test_a_momentum_buffer_of_none_starts_afresh(place):
    options = dict(momentum=0.9, dampening=0.5)
    ours, theirs = make(opkiln.torch, "SGD", options, make_params(place)), reference("SGD", options)
    for optimizer in (ours, theirs):
        train(optimizer, [0, 2, 4]).state[params_of(optimizer)[0]]["momentum_buffer"] = None
    assert_alike(train(ours, [6, 8]), train(theirs, [6, 8]))


@like_torch
@pytest.mark.parametrize(
    "tie", ["listed twice", "same memory", "shifted", "with gaps", "two groups"]
)
def test_parameters_that_share_memory_take_turns_as_in_torch(place, name, options, tie):
    def run(module, place, dtype):
        memory = random((3 << 15,), 0).to(place, dtype)
        a = memory[::2] if tie == "with gaps" else memory[: 2 << 15]
        b = {"listed twice": a, "shifted": memory[1 << 15 :]}.get(tie, a.detach())
        groups = [{"params": [a]}, {"params": [b]}] if tie == "two groups" else [a, b]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*duplicate parameters")
            optimizer = getattr(module, name)(groups, lr=0.1, **options)
        for seed in range(3):
            a.grad, b.grad = (random(a.shape, 2 * seed + it).to(a) for it in (1, 2))
            optimizer.step()
        return values(memory)

    expected = run(torch.optim, "cpu", torch.float64)
    assert_close(run(opkiln.torch, place, torch.float32), expected, "float32", scale=20)


def test_a_compiled_step_orders_parameters_that_share_memory(place):
    torch.compiler.reset()
    a = torch.zeros(1 << 17, device=place)
    params = [a, a.detach()]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = opkiln.torch.SGD(params, lr=1)
    torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    assert (a == -2).all()


def test_a_gradient_that_two_parameters_share_is_only_read(place):
    params, grad = [torch.zeros(3, device=place) for _ in range(2)], torch.ones(3, device=place)
    optimizer = opkiln.torch.SGD(params, lr=1)
    for _ in range(3):
        params[0].grad = params[1].grad = grad
        optimizer.step()
    assert torch.cat(params).tolist() == [-3] * 6 and optimizer._plan.is_checked


@every_class
def test_a_step_runs_on_fake_tensors_and_under_other_modes(name, options):
    from torch._subclasses import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode

    with FakeTensorMode():
        param = torch.ones(5, 7)
        param.grad = torch.ones(5, 7)
        optimizer = getattr(opkiln.torch, name)([param], max_grad_norm=1.0, **options)
        optimizer.step()
    assert {it.shape for it in optimizer.state[param].values()} - {()} == {(5, 7)}
    ours = train(make(opkiln.torch, name, options, make_params("cpu")), [0, 2])
    set_grads(ours, 4)
    with FlopCounterMode(display=False):
        ours.step()
    assert_alike(train(ours, [6]), reference(name, options, [0, 2, 4, 6]))


@every_class
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_masters_survive_a_distributed_checkpoint(tmp_path, name, options):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    def start():
        model = torch.nn.ParameterList(make_params("cpu", torch.bfloat16))
        return model, make(opkiln.torch, name, options, list(model), master_weights=True)

    def state_of(run):
        return dict(zip(("model_state_dict", "optim_state_dict"), state_dict.get_state_dict(*run)))

    before, after = start(), start()
    train(before[1], [0, 2])
    dcp.save(state_of(before), checkpoint_id=tmp_path)
    dcp.load(state := state_of(after), checkpoint_id=tmp_path)
    state_dict.set_state_dict(*after, **state)
    assert_alike(train(after[1], [4]), train(before[1], [4]), scale=0)


def test_a_checkpoint_that_names_master_weights_as_off_loads():
    params = make_params("cpu", torch.bfloat16)
    checkpoint = train(make(opkiln.torch, "AdamW", {}, params), [0]).state_dict()
    for group in checkpoint["param_groups"]:
        group["master_weights"] = False
    for masters in (False, True):
        ours = make(opkiln.torch, "AdamW", {}, params, master_weights=masters)
        ours.load_state_dict(checkpoint)
        state = train(ours, [2]).state[params[0]]
        assert state["step"] == 2 and ("master_param" in state) == masters


@every_class
def test_a_grad_scaler_serves_float16_parameters_without_fused(place, name, options):
    params = make_params(place, torch.float16)
    ours = make(opkiln.torch, name, options, params, master_weights=True)
    scaler = torch.amp.GradScaler(place, init_scale=256)
    for seed in (0, 2, 4):
        set_grads(ours, seed, scaler.scale(torch.ones((), device=place)).item())
        scaler.step(ours)
        scaler.update()
    for param, other in zip(params, params_of(reference(name, options, [0, 2, 4]))):
        assert_close(values(ours.state[param]["master_param"]), values(other), "float32", scale=5)


@like_torch
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_rate_may_be_a_16_bit_tensor(place, name, options, dtype):
    rate = torch.tensor(0.125, dtype=dtype, device=place)
    ours = make(opkiln.torch, name, options, make_params(place), lr=rate)
    assert_alike(train(ours, range(3)), reference(name, {**options, "lr": 0.125}, range(3)))
