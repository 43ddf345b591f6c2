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
    saved,
    set_grads,
    train,
    values,
)


@like_torch
def test_an_optimizer_is_an_instance_of_torchs_and_has_its_groups(name, options):
    ours = make(opkiln.torch, name, options, make_params("cpu"))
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


def resume_directly(before, after, _):
    after.load_state_dict(saved(before))
    for param, other in zip(params_of(after), params_of(before)):
        param.data.copy_(other)


def resume_through_files(before, after, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    def state_of(model, optimizer):
        parts = state_dict.get_state_dict(model, optimizer)
        return dict(zip(("model_state_dict", "optim_state_dict"), parts))

    writer, reader = ((torch.nn.ParameterList(params_of(it)), it) for it in (before, after))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(state_of(*writer), checkpoint_id=folder)
        dcp.load(state := state_of(*reader), checkpoint_id=folder)
    state_dict.set_state_dict(*reader, **state)


def in_bfloat16(module, name, options, **more):
    params = [torch.nn.Parameter(it) for it in make_params("cpu", torch.bfloat16)]
    return make(module, name, options, params, **more)


each_way_to_resume = pytest.mark.parametrize("resume", [resume_directly, resume_through_files])


@every_class
def test_masters_survive_a_distributed_checkpoint(tmp_path, name, options):
    before, after = (in_bfloat16(opkiln.torch, name, options, master_weights=True) for _ in "ab")
    resume_through_files(train(before, [0, 2]), after, tmp_path)
    assert_alike(train(after, [4]), train(before, [4]), scale=0)


@each_way_to_resume
def test_options_come_back_from_a_checkpoint(tmp_path, resume):
    before = in_bfloat16(opkiln.torch, "AdamW", {}, max_grad_norm=0.5, stochastic_rounding=True)
    after = in_bfloat16(opkiln.torch, "AdamW", {})
    resume(train(before, [0, 2]), after, tmp_path)
    assert all(map(torch.equal, params_of(train(after, [4])), params_of(train(before, [4]))))
    assert after.grad_norm == before.grad_norm


@each_way_to_resume
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", dict(momentum=0.9))], ids=str)
def test_options_outlast_a_checkpoint_of_torchs(tmp_path, name, options, resume):
    theirs = train(in_bfloat16(torch.optim, name, options), [0, 2])
    own = dict(master_weights=True, max_grad_norm=1e9, stochastic_rounding=True)
    ours = in_bfloat16(opkiln.torch, name, options, **own)
    resume(theirs, ours, tmp_path)
    assert all(own.items() <= group.items() for group in ours.param_groups)
    exact = make(torch.optim, name, options, [it.detach().double() for it in params_of(theirs)])
    exact.load_state_dict(saved(theirs))
    for param, other in zip(params_of(train(ours, [4])), params_of(train(exact, [4]))):
        assert_close(values(ours.state[param]["master_param"]), values(other), "float32", scale=5)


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
