"""max_grad_norm= and stochastic_rounding=."""

import copy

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
    saved,
    set_grads,
    train,
    values,
)

# Without a large eps, Adam's steps hardly depend on the size of the gradients.
clipping_classes = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", dict(eps=0.1)),
        ("SGD", dict(momentum=0.9, weight_decay=0.1)),
        ("Adagrad", dict(eps=0.1)),
        ("Lion", {}),
    ],
    ids=str,
)


def clip_and_step(optimizer, seed, factor=1):
    set_grads(optimizer, seed, factor)
    norm = torch.nn.utils.clip_grad_norm_(params_of(optimizer), 2.0)
    optimizer.step()
    return norm


@clipping_classes
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_clipping_is_that_of_clip_grad_norm(place, name, options, mode):
    ours = make(opkiln.torch, name, options, make_params(place), max_grad_norm=2.0)
    theirs, step = reference(name, options), ours.step
    if mode == "compiled":
        torch.compiler.reset()
        step = torch.compile(lambda: ours.step(), fullgraph=True, backend="aot_eager")
    for seed, factor in [(0, 1), (2, 2**-10), (4, 64), (6, 1)]:
        set_grads(ours, seed, factor)
        grad = params_of(ours)[0].grad
        before = grad.clone(), grad._version
        step()
        assert_close(values(ours.grad_norm), values(clip_and_step(theirs, seed, factor)), "float32")
        assert torch.equal(grad, before[0]) and grad._version == before[1]
    assert_alike(ours, theirs)


@clipping_classes
@pytest.mark.parametrize("fused", [None, True])
def test_the_norm_is_that_of_the_unscaled_gradients(place, name, options, fused):
    ours = make(opkiln.torch, name, options, make_params(place), max_grad_norm=2.0, fused=fused)
    theirs, scaler = reference(name, options), torch.amp.GradScaler(place, init_scale=1024)
    for seed in (0, 2, 4, 6):
        set_grads(ours, seed, scaler.scale(torch.ones((), device=place)))
        scaler.step(ours)
        scaler.update()
        assert_close(values(ours.grad_norm), values(clip_and_step(theirs, seed)), "float32")
    assert_alike(ours, theirs)


def test_a_group_may_have_its_own_limit():
    params = [torch.zeros(1) for _ in range(3)]
    for param, grad in zip(params, (3, 4, 12)):
        param.grad = torch.full((1,), float(grad))
    groups = [{"params": [param]} for param in params]
    groups[1]["max_grad_norm"], groups[2]["max_grad_norm"] = 6.5, None
    optimizer = opkiln.torch.SGD(groups, lr=1, max_grad_norm=1.3)
    assert optimizer.grad_norm is None
    optimizer.step()
    assert optimizer.grad_norm == 13
    assert_close(values(torch.cat(params)), [-0.3, -2, -12], "float32")


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "Lion", "LAMB"])
def test_steps_too_small_for_bfloat16_add_up(place, name):
    def run(dtype, **options):
        param = torch.full((4096,), 1.5, dtype=dtype, device=place)
        param.grad = torch.full_like(param, 1 / 64 if name == "LAMB" else 1)
        optimizer = getattr(opkiln.torch, name)([param], lr=1e-3, **options)
        for _ in range(300):
            optimizer.step()
        return [tensor.double() for tensor in (param, *optimizer.state[param].values())]

    assert (run(torch.bfloat16)[0] == 1.5).all()
    at_random = run(torch.bfloat16, stochastic_rounding=True)
    # SGD and Lion gain a counter.
    tensors = [[it for it in each if it.dim()] for each in (at_random, run(torch.float64))]
    for found, exact in zip(*tensors, strict=True):
        assert abs(found.mean() - exact.mean()) <= 5 * found.std() / 64 + 1e-3 * exact.mean()


@every_class
def test_replicas_and_a_resumed_run_round_alike(place, name, options):
    def start():
        params = make_params(place, torch.bfloat16)
        return make(opkiln.torch, name, options, params, stochastic_rounding=True)

    random_state = torch.get_rng_state()
    unbroken, before, after = train(start(), range(0, 16, 2)), train(start(), [0, 2, 4]), start()
    copied = copy.deepcopy(before)
    after.load_state_dict(saved(before))
    for param, other in zip(params_of(after), params_of(before)):
        param.data.copy_(other)
    for optimizer in (after, copied):
        assert all(
            map(torch.equal, params_of(train(optimizer, range(6, 16, 2))), params_of(unbroken))
        )
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("together", [True, False], ids=["one optimizer", "shards of two"])
def test_tensors_of_one_size_are_rounded_independently(place, together):
    """In one optimizer even equal gradients will do. Apart, only they tell shards from replicas."""
    params = [torch.full((4096,), 1.5, dtype=torch.bfloat16, device=place) for _ in range(2)]
    for param, grad in zip(params, (1, 1 if together else 1 + 2**-7)):
        param.grad = torch.full_like(param, grad)
    for own in [params] if together else [params[:1], params[1:]]:
        opkiln.torch.SGD(own, lr=2**-8, stochastic_rounding=True).step()
    assert torch.corrcoef(torch.stack(params).double())[0, 1].abs() < 4 / 64


def test_a_weight_that_two_stages_share_is_rounded_alike_in_both(place):
    copies = [torch.full((4096,), 1.5, dtype=torch.bfloat16, device=place) for _ in range(2)]
    other = torch.ones(7, dtype=torch.bfloat16, device=place)
    for stage in ([copies[0], other], [other, copies[1]]):
        for param in stage:
            param.grad = torch.ones_like(param)
        opkiln.torch.SGD(stage, lr=2**-8, stochastic_rounding=True).step()
    assert torch.equal(*copies) and len(copies[0].unique()) == 2


def test_only_bfloat16_is_rounded_at_random(place):
    optimizer = make(opkiln.torch, "AdamW", {}, make_params(place), stochastic_rounding=True)
    assert_alike(train(optimizer, range(3)), reference("AdamW", {}, range(3)))
    halves = make(
        opkiln.torch, "AdamW", {}, make_params(place, torch.float16), stochastic_rounding=True
    )
    with pytest.raises(TypeError, match="stochastic rounding is for bfloat16; use master weights"):
        train(halves, [0])
