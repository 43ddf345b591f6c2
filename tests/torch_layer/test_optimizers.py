import copy
import pickle

import numpy as np
import opkiln.torch
import pytest
import torch
from support import optim
from support.numerics import assert_close
from support.optimizers import (
    EVERY_CLASS,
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
from support.pairwise import parametrize_pairwise


@like_torch
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_steps_and_state_follow_torch(place, name, options, dtype):
    ours = make(opkiln.torch, name, options, make_params(place, getattr(torch, dtype)))
    theirs = reference(name, options, range(1, 11))
    assert_alike(train(ours, range(1, 11)), theirs, dtype)
    assert ours.param_groups[0].keys() == theirs.param_groups[0].keys()


@pytest.mark.parametrize("name", ["Lion", "LAMB"])
def test_lion_and_lamb_follow_their_formulas(place, name):
    options = dict(betas=(0.81234, 0.9), weight_decay=0.1)
    optimizer = make(opkiln.torch, name, options, make_params(place))
    params = params_of(optimizer)
    states = [{"p": values(param), "m": 0, "v": 0} for param in params]
    for step in (1, 2, 3):
        train(optimizer, [2 * step])
        norm = np.linalg.norm([np.linalg.norm(values(param.grad)) for param in params])
        for index, (param, state) in enumerate(zip(params, states)):
            shared = dict(p=state["p"], g=values(param.grad), m=state["m"], weight_decay=0.1)
            shared.update(lr=0.05 if index < 2 else 0.02, beta1=0.81234, beta2=0.9)
            lamb = dict(v=state["v"], step=step, eps=1e-6, grad_multiplier=1 / norm)
            state.update(optim.lion(**shared) if name == "Lion" else optim.lamb(**shared, **lamb))
            assert_close(values(param), state["p"], "float32", scale=5)


def test_each_parameter_counts_its_own_steps_whatever_its_dtype(place):
    params = make_params(place)
    params[0] = params[0].detach().bfloat16().requires_grad_()
    ours = train(make(opkiln.torch, "AdamW", {}, params), range(1, 11))
    theirs = params_of(reference("AdamW", {}, range(1, 11)))
    assert [ours.state[param]["step"].item() for param in params[:2]] == [10, 5]
    assert ours.state[params[0]]["exp_avg"].dtype == torch.bfloat16
    assert_close(values(params[0]), values(theirs[0]), "bfloat16", rtol=10 * 2**-8, scale=0.5)
    assert_close(values(params[1]), values(theirs[1]), "float32", scale=5)


@every_class
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_master_weights_keep_float32_precision_through_a_checkpoint(place, name, options, dtype):
    params = make_params(place, dtype)
    before = train(make(opkiln.torch, name, options, params, master_weights=True), range(3))
    after = make(opkiln.torch, name, options, params, master_weights=True)
    after.load_state_dict(saved(before))
    train(after, range(3, 6))
    for param, other in zip(params, params_of(reference(name, options, range(6)))):
        master = after.state[param]["master_param"]
        assert_close(values(master), values(other), "float32", scale=5)
        assert torch.equal(param, master.to(dtype))


@parametrize_pairwise(
    case=EVERY_CLASS,
    dtype=[torch.float16, torch.bfloat16],
    way=["copy_", "data.copy_", "data =", "before a checkpoint"],
)
def test_master_weights_notice_other_writers(place, case, dtype, way):
    (name, options), params = case, make_params(place, dtype)
    ours = train(make(opkiln.torch, name, options, params, master_weights=True), [0, 2, 4])
    theirs, checkpoint = reference(name, options, [0, 2, 4]), saved(ours)
    # The other rows keep their masters' precision.
    new = params[0].detach().clone()
    new[1] = params_of(theirs)[0].data[1] = 9
    if way == "data =":
        params[0].data = new
    else:
        (params[0].detach() if way == "copy_" else params[0].data).copy_(new)
    if way == "before a checkpoint":
        ours.load_state_dict(checkpoint)
    master = train(ours, [6]).state[params[0]]["master_param"]
    assert_close(values(master), values(params_of(train(theirs, [6]))[0]), "float32", scale=5)
    assert torch.equal(params[0], master.to(dtype))


@like_torch
@pytest.mark.parametrize("first", [torch.optim, opkiln.torch], ids=["from_torch", "to_torch"])
def test_checkpoints_load_both_ways(place, name, options, first):
    params = make_params(place)
    before = train(make(first, name, options, params), range(3))
    after = getattr(opkiln.torch if first is torch.optim else torch.optim, name)(
        [{"params": params[:2]}, {"params": params[2:]}]
    )
    after.load_state_dict(saved(before))
    assert_alike(train(after, range(3, 6)), reference(name, options, range(6)))


@pytest.mark.parametrize("shape", ["apex", "torch 1.10"])
def test_older_checkpoints_load(place, shape):
    params = make_params(place)
    checkpoint = saved(train(make(torch.optim, "AdamW", {}, params), [0, 2, 4]))
    for group in checkpoint["param_groups"]:
        for key in set(group) - {"params", "lr", "betas", "eps", "weight_decay"}:
            del group[key]
        group.update({"step": 3, "bias_correction": True} if shape == "apex" else {})
    for state in checkpoint["state"].values():
        del state["step"]
        state.update({} if shape == "apex" else {"step": 3})
    ours = make(opkiln.torch, "AdamW", {}, params)
    ours.load_state_dict(checkpoint)
    assert_alike(train(ours, [6, 7]), reference("AdamW", {}, [0, 2, 4, 6, 7]))


@every_class
def test_optimizers_can_be_copied_and_pickled(name, options):
    optimizer = train(make(opkiln.torch, name, options, make_params("cpu")), [0])
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_alike(train(twin, [1, 2]), reference(name, options, range(3)))


@every_class
def test_any_layout(place, name, options):
    params = make_params(place)
    backing = torch.full((3, 1400), 9.0, device=place)
    params[0].data = backing[:, ::2].copy_(params[0].data)
    params[4].data = params[4].data.contiguous(memory_format=torch.channels_last)
    ours, theirs = make(opkiln.torch, name, options, params), reference(name, options)
    for seed in (0, 2):
        for optimizer in (ours, theirs):
            set_grads(optimizer, seed)
            vector = params_of(optimizer)[1]
            vector.grad = vector.grad[0].expand(5)
            optimizer.step()
    assert_alike(ours, theirs)
    assert (backing[:, 1::2] == 9).all()


@like_torch
def test_complex_parameters(place, name, options):
    def run(module, place, dtype):
        params = [torch.view_as_complex(random((9, 2), 0)).to(place, dtype).requires_grad_()]
        optimizer = getattr(module, name)(params, lr=0.1, **options)
        for seed in (1, 2):
            params[0].grad = torch.view_as_complex(random((9, 2), seed)).to(place, dtype)
            optimizer.step()
        return optimizer

    ours = run(opkiln.torch, place, torch.complex64)
    assert_alike(ours, run(torch.optim, "cpu", torch.complex128))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "LAMB"])
def test_sparse_gradients_work_where_they_do_in_torch(place, name):
    table = torch.nn.Embedding(6, 3, sparse=True).to(place)
    twin = table.weight.detach().cpu().double().requires_grad_()
    table(torch.tensor([1, 4, 1], device=place)).square().sum().backward()
    twin.grad = table.weight.grad.to_dense().cpu().double()
    optimizer = getattr(opkiln.torch, name)(table.parameters(), lr=0.1)
    if name in ("Adam", "LAMB"):
        with pytest.raises(RuntimeError, match="does not support sparse gradients"):
            optimizer.step()
    else:
        optimizer.step()
        getattr(torch.optim, name)([twin], lr=0.1).step()
    assert_close(values(table.weight), values(twin), "float32", scale=1)


def test_adagrad_without_eps_leaves_the_rows_that_a_sparse_gradient_lacks(place):
    params = [torch.ones(3, 2, device=place) for _ in range(2)]
    for module, param in zip((opkiln.torch, torch.optim), params):
        param.grad = torch.tensor([[0.0, 0], [2, -3], [0, 0]], device=place).to_sparse(1)
        module.Adagrad([param], lr=0.5, eps=0).step()
    assert params[0].tolist() == params[1].tolist() == [[1, 1], [0.5, 1.5], [1, 1]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchs_sparse_momentum_buffer_takes_in_new_rows(place, dtype):
    param, rows = torch.zeros(3, 1, device=place), torch.eye(3, device=place)[:, :, None]
    theirs = torch.optim.SGD([param], lr=1, momentum=0.5)
    param.grad = rows[0].to_sparse()
    theirs.step()
    param = param.to(getattr(torch, dtype))
    ours = opkiln.torch.SGD([param], master_weights=True)
    ours.load_state_dict(theirs.state_dict())
    for row in rows[1:]:
        param.grad = row.to(param).to_sparse()
        ours.step()
    assert param.flatten().tolist() == [-1.75, -1.5, -1]


@pytest.mark.skipif(not hasattr(torch, "_efficientzerotensor"), reason="this torch has none")
def test_a_gradient_of_zeros_with_no_storage():
    param = torch.ones(3)
    param.grad = torch._efficientzerotensor(3)
    opkiln.torch.AdamW([param], lr=0.5, weight_decay=1).step()
    assert param.tolist() == [0.5] * 3


def test_make_fx_records_a_step():
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(param, grad):
        param.grad = grad
        opkiln.torch.SGD([param], lr=0.5).step()

    param = torch.ones(3)
    make_fx(step)(torch.ones(3), torch.ones(3))(param, torch.full((3,), 4.0))
    assert param.tolist() == [-1] * 3


def test_adagrad_shares_its_sums():
    optimizer = make(opkiln.torch, "Adagrad", {}, make_params("cpu")[:3])
    optimizer.share_memory()
    assert [state["sum"].is_shared() for state in optimizer.state.values()] == [True] * 3


@every_class
@pytest.mark.parametrize(("fused", "unscale_first"), [(True, False), (True, True), (None, False)])
def test_grad_scaler_unscales_and_skips(place, name, options, fused, unscale_first):
    ours = make(opkiln.torch, name, options, make_params(place), fused=fused)
    assert ours._step_supports_amp_scaling == bool(fused)
    scaler = torch.amp.GradScaler(place, init_scale=1024)
    for seed, overflows in [(8, True), (0, False), (9, True), (1, False), (2, False)]:
        set_grads(ours, seed, scaler.scale(torch.ones((), device=place)))
        last = params_of(ours)[-1]
        last.grad[0, 0, 0, 0] *= float("inf") if overflows else 1
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
    theirs = reference(name, options, range(3))
    assert_alike(ours, theirs)
    assert scaler.get_scale() == 256
    np.testing.assert_array_equal(values(last.grad), values(params_of(theirs)[-1].grad))


@every_class
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_step_compiles_into_one_graph(place, name, options, backend):
    torch.compiler.reset()
    ours = make(opkiln.torch, name, options, make_params(place), lr=torch.tensor(0.05))
    step = torch.compile(lambda: ours.step(), fullgraph=True, backend=backend)
    for seed in (0, 2, 4):
        set_grads(ours, seed)
        step()
    assert_alike(train(ours, [5]), reference(name, options, [0, 2, 4, 5]))


def test_closures_schedulers_and_added_groups(place):
    def run(module, params):
        optimizer = module.AdamW(params[:1], lr=0.1)
        optimizer.add_param_group({"params": params[1:], "weight_decay": 0})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

        def closure():
            optimizer.zero_grad()
            loss = sum(param.square().sum() for param in params)
            loss.backward()
            return loss

        for _ in range(4):
            assert optimizer.step(closure) > 0
            schedule.step()
        return optimizer

    ours = run(opkiln.torch, make_params(place))
    assert_alike(ours, run(torch.optim, make_params("cpu", torch.float64)))


@every_class
def test_one_group_may_have_masters_for_some_parameters(place, name, options):
    params = make_params(place)
    params[::2] = make_params(place, torch.bfloat16)[::2]
    ours = train(make(opkiln.torch, name, options, params, master_weights=True), range(1, 4))
    for param, other in zip(params, params_of(reference(name, options, range(1, 4)))):
        exact = ours.state[param]["master_param"] if param.dtype == torch.bfloat16 else param
        assert_close(values(exact), values(other), "float32", scale=5)


def test_autograd_notices_a_step_between_forward_and_backward(place):
    optimizer = make(opkiln.torch, "SGD", {}, make_params(place))
    loss = params_of(optimizer)[0].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_class
@pytest.mark.parametrize("fault", ["integer", "meta", "repeated"])
def test_a_bad_parameter_in_the_last_group_stops_all_groups(place, name, options, fault):
    ours = make(opkiln.torch, name, options, make_params(place))
    bad = {
        "integer": torch.ones(3, dtype=torch.int32, device=place),
        "meta": torch.ones(3, device="meta"),
        "repeated": torch.ones(1, device=place).expand(3),
    }[fault]
    ours.add_param_group({"params": [bad]})
    with pytest.raises((TypeError, ValueError), match=r"dtype|meta|repeats"):
        train(ours, [0])
    del ours.param_groups[-1]
    assert_alike(train(ours, [2]), reference(name, options, [2]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", dict(lr=-1)),
        ("Adam", dict(lr=torch.ones(2))),
        ("AdamW", dict(betas=(0.9, 1))),
        ("AdamW", dict(differentiable=True)),
        ("SGD", dict(nesterov=True)),
        ("Adagrad", dict(eps=float("nan"))),
        ("LAMB", dict(max_grad_norm=0)),
        ("Lion", dict(max_grad_norm=-1)),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(opkiln.torch, name)(make_params("cpu"), **options)
