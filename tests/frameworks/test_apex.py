"""The package that `--apex` provides."""

import copy
import importlib
import inspect
import itertools
from contextlib import nullcontext

import pytest
import torch
from opkiln._frameworks import apex
from opkiln._frameworks.apex import amp, optimizers
from opkiln._frameworks.apex.normalization import fused_layer_norm as norms
from support import optim
from support.norm_situations import RefusingEmpty
from torch._subclasses import FakeTensorMode

ADAM_KEYS = {"params", "lr", "bias_correction", "betas", "eps", "weight_decay", "step"}
LAMB_KEYS = ADAM_KEYS | {"grad_averaging", "max_grad_norm"}
MOMENTS = {"exp_avg", "exp_avg_sq"}
SGD_KEYS = {"params", "lr", "momentum", "dampening", "weight_decay", "nesterov"}
NOVOGRAD_KEYS = ADAM_KEYS | {"grad_averaging", "norm_type", "init_zero", "exp_avg_sq"}
OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
LAMB = dict(OPTIONS, beta1=0.9, beta2=0.999, eps=1e-6)


def make_params(place, dtypes=(torch.float32, torch.float32)):
    torch.manual_seed(0)
    return [torch.randn(33).to(place, dtype).requires_grad_() for dtype in dtypes]


def gradient(number, like):
    # float16 and bfloat16 hold these exactly.
    values = torch.randint(-99, 99, (33,), generator=torch.Generator().manual_seed(number)) / 64
    return values.to(like)


def train(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for index, param in enumerate(params):
            param.grad = gradient(10 * step + index, param)
        optimizer.step()
    return params


def assert_close(tensors, expected, tolerance=2e-6):
    for tensor, wanted in zip(tensors, expected, strict=True):
        wanted = torch.as_tensor(wanted).cpu().double()
        torch.testing.assert_close(tensor.cpu().double(), wanted, rtol=tolerance, atol=tolerance)


def widened(params):
    return [param.detach().double().requires_grad_() for param in params]


@pytest.mark.parametrize(
    ("name", "options", "judge", "judge_options"),
    [
        ("FusedAdam", {}, "AdamW", {}),
        ("FusedAdam", {"adam_w_mode": False}, "Adam", {}),
        ("FusedAdam", {"capturable": True}, "AdamW", {}),
        ("FusedSGD", {"momentum": 0.9, "dampening": 0.5}, "SGD", None),
        ("FusedSGD", {"momentum": 0.9, "nesterov": True}, "SGD", None),
        ("FusedAdagrad", {}, "Adagrad", {}),
    ],
    ids=str,
)
def test_optimizers_follow_torchs(place, name, options, judge, judge_options):
    params = make_params(place)
    judge_options = options if judge_options is None else judge_options
    expected = getattr(torch.optim, judge)(widened(params), **OPTIONS, **judge_options)
    optimizer = getattr(optimizers, name)(params[:1], **OPTIONS, **options)
    optimizer.add_param_group({"params": params[1:]})
    assert_close(train(optimizer, range(5)), train(expected, range(5)))


@pytest.mark.parametrize("name", ["FusedLAMB", "FusedMixedPrecisionLamb"])
def test_lamb_clips_all_groups_together(place, name):
    params = make_params(place)
    states = [{"p": param.detach().double().cpu().numpy(), "m": 0, "v": 0} for param in params]
    for step in (1, 2, 3):
        grads = [gradient(10 * step + index, torch.float64) for index in range(2)]
        for state, grad in zip(states, grads):
            clipped = (grad / torch.cat(grads).norm()).numpy()
            state.update(optim.lamb(state["p"], clipped, state["m"], state["v"], step=step, **LAMB))
    optimizer = getattr(optimizers, name)([{"params": [param]} for param in params], **OPTIONS)
    assert_close(train(optimizer, (1, 2, 3)), [state["p"] for state in states])


def test_novograd_starts_from_the_first_gradients_norm(place):
    params = make_params(place, (torch.float32, torch.float16))
    (p,), g = widened(params[:1]), gradient(0, params[0]).double()
    optimizer = optimizers.FusedNovoGrad(params, bias_correction=False, **OPTIONS)
    assert_close(train(optimizer, [0])[:1], [p - 0.01 * (0.1 * g / g.norm() + 0.1 * p)])
    narrow_norm = gradient(1, torch.float64).norm()
    assert_close(optimizer.param_groups[0]["exp_avg_sq"], [narrow_norm[None], g.norm()[None]])


@pytest.mark.parametrize(
    ("name", "options", "state_keys", "group_keys"),
    [
        ("FusedAdam", {}, MOMENTS, ADAM_KEYS),
        ("FusedAdam", {"capturable": True}, MOMENTS, ADAM_KEYS),
        ("FusedSGD", {"momentum": 0.9}, {"momentum_buffer"}, SGD_KEYS),
        ("FusedAdagrad", {}, {"sum"}, {"params", "lr", "eps", "weight_decay"}),
        ("FusedLAMB", {}, MOMENTS, LAMB_KEYS),
        ("FusedMixedPrecisionLamb", {}, MOMENTS, LAMB_KEYS),
        ("FusedNovoGrad", {}, {"exp_avg"}, NOVOGRAD_KEYS),
    ],
)
def test_checkpoints_have_apexs_layout_and_resume_exactly(
    place, name, options, state_keys, group_keys
):
    params = make_params(place, (torch.float32, torch.float16, torch.bfloat16))
    optimizer = getattr(optimizers, name)(params, **OPTIONS, **options)
    train(optimizer, range(2))
    saved, twin = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer)
    assert all(state.keys() == state_keys for state in saved["state"].values())
    assert saved["param_groups"][0].keys() == group_keys
    assert saved["param_groups"][0].get("step", 2) == 2
    resumed = getattr(optimizers, name)(copy.deepcopy(params), lr=1, **options)
    resumed.load_state_dict(saved)
    train(optimizer, range(2, 4))
    for other in (resumed, twin):
        assert_close(train(other, range(2, 4)), params, tolerance=0)
    optimizer.zero_grad(set_to_none=True)
    assert all(param.grad is None for param in params)


def test_fused_adam_resumes_from_torchs_checkpoint(place):
    params = make_params(place)
    expected = train(torch.optim.AdamW(widened(params), **OPTIONS), range(6))
    first = torch.optim.AdamW(params, **OPTIONS)
    train(first, range(3))
    second = optimizers.FusedAdam(params)
    second.load_state_dict(first.state_dict())
    assert_close(train(second, range(3, 6)), expected)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("FusedAdam", {"capturable": True, "eps": 0.1}), ("FusedMixedPrecisionLamb", {"eps": 0.1})],
    ids=str,
)
def test_grad_scaler_skips_an_overflow(place, name, options, unscales_first):
    params = make_params(place)
    expected = train(getattr(optimizers, name)(copy.deepcopy(params), **options), [0, 2])
    optimizer, scaler = getattr(optimizers, name)(params, **options), torch.amp.GradScaler(place)
    for step, factor in enumerate([1, float("inf"), 1]):
        optimizer.zero_grad()
        terms = [param * gradient(10 * step + index, param) for index, param in enumerate(params)]
        scaler.scale(sum(terms).sum() * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0]["step"].tolist() == [2] and scaler.get_scale() == 2**15
    assert_close(params, expected)


@pytest.mark.parametrize(
    ("name", "options", "attribute"),
    [
        ("FusedAdam", {"capturable": True, "master_weights": True}, "master"),
        ("FusedMixedPrecisionLamb", {"reduced_precision_dtype": torch.bfloat16}, "full_precision"),
    ],
    ids=str,
)
def test_master_weights(place, name, options, attribute):
    params = make_params(place, (torch.bfloat16,))
    expected = train(getattr(optimizers, name)([params[0].detach().float()]), range(3))
    optimizer = getattr(optimizers, name)(params, **options)
    train(optimizer, range(3))
    masters = getattr(optimizer, f"param_groups_{attribute}")[0]["params"]
    assert_close(masters, expected)
    assert torch.equal(params[0], masters[0].bfloat16())
    params[0].data.fill_(5)
    assert (train(optimizer, [3])[0] == 5).all()


@pytest.mark.parametrize("name", optimizers.__all__)
def test_zero_grad_leaves_none_as_apex_does_with_this_torch(name):
    optimizer = getattr(optimizers, name)(make_params("cpu"), lr=0.1)
    for optimizer.set_grad_none in (False, True):
        params = train(optimizer, [0])
        optimizer.zero_grad(set_to_none=False)
        assert not params[0].grad.any()
        optimizer.zero_grad()
        assert params[0].grad is None


@pytest.mark.parametrize("stride", [1, 2])
def test_tied_parameters_take_turns(place, stride):
    memory = torch.zeros(stride << 18, device=place)
    params = [memory[::stride] for _ in range(4)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizers.FusedSGD(params, lr=1).step()
    assert (params[0] == -4).all()


def test_what_apex_refuses():
    params = make_params("cpu")
    for options in ({"amsgrad": True}, {"master_weights": True}):
        with pytest.raises(RuntimeError):
            optimizers.FusedAdam(params, **options)
    with pytest.raises(RuntimeError, match="no longer takes"):
        optimizers.FusedAdam(params).step(scale=2)
    with pytest.raises(RuntimeError, match="only float16, bfloat16 and float32"):
        train(optimizers.FusedAdam(widened(params)), [0])
    params[0].grad = torch.ones(33).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizers.FusedAdam(params).step()
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="must have one"):
        norms.MixedFusedRMSNorm(8, elementwise_affine=False)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norms.FusedLayerNorm(8)(torch.ones(2, 9))


def test_what_is_left_out():
    assert amp.half_function(len) is len
    with pytest.raises(RuntimeError, match=r"Use torch\.amp"):
        amp.initialize(None, None, opt_level="O1")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{apex.__name__}.contrib.layer_norm")


def assert_is_norm(y, centered, inputs, tolerance):
    x, *affine = wide = widened(inputs)
    judge = torch.nn.functional.layer_norm if centered else torch.nn.functional.rms_norm
    expected, dy = judge(x, (3, 8), *affine, eps=1e-3), torch.randn_like(y)
    gradients = torch.autograd.grad(y, inputs, dy)
    assert [it.dtype for it in gradients] == [it.dtype for it in inputs]
    wanted = expected, *torch.autograd.grad(expected, wide, dy.double())
    assert_close((y, *gradients), wanted, tolerance)


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("name", "affine", "dtype", "keys"),
    [
        ("FusedLayerNorm", True, torch.float32, ["weight", "bias"]),
        ("FusedLayerNorm", False, torch.float32, []),
        ("FusedRMSNorm", True, torch.float16, ["weight"]),
        ("FusedRMSNorm", False, torch.float32, []),
        ("MixedFusedLayerNorm", None, torch.float16, ["weight", "bias"]),
        ("MixedFusedRMSNorm", None, torch.float16, ["weight"]),
    ],
    ids=str,
)
def test_modules_with_half_weights(place, name, affine, dtype, keys, memory_efficient):
    torch.manual_seed(0)
    arguments = [(3, 8), 1e-3] + ([] if affine is None else [affine])
    module = getattr(norms, name)(*arguments, memory_efficient=memory_efficient)
    assert list(module.state_dict()) == keys and hasattr(module, "bias") == ("Layer" in name)
    assert isinstance(module.normalized_shape, torch.Size)
    assert not isinstance(module, torch.nn.LayerNorm)
    for param in module.to(place, torch.float16).parameters():
        torch.nn.init.uniform_(param, 1, 2)
    x = torch.randn(4, 3, 8, device=place, requires_grad=True)
    y = module(x)
    assert y.dtype == dtype
    assert_is_norm(y, "Layer" in name, [x, *module.parameters()], 4e-3 if keys else 1e-5)


@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_norms_round_their_operands_under_cuda_autocast(place, name, dtype, monkeypatch):
    if place == "cpu":
        # Stands in for the question of whether CUDA autocast applies.
        monkeypatch.setattr(norms, "is_autocast", lambda it: it.dtype is not torch.float64)
        monkeypatch.setattr(norms, "_autocast_dtype", lambda: dtype)
    torch.manual_seed(0)
    module = getattr(norms, name)(64).to(place)
    for param in module.parameters():
        torch.nn.init.uniform_(param, 1, 2)
    # So far from zero that rounding the input changes LayerNorm's output by many steps.
    x = (torch.randn(9, 64, device=place) + 30).requires_grad_()
    rounded, rounded_x = copy.deepcopy(module).to(dtype), x.detach().to(dtype).requires_grad_()
    with torch.autocast(place, dtype):
        y = module(x)
    expected, dy = rounded(rounded_x), torch.randn_like(y)
    assert y.dtype == dtype and torch.equal(y, expected)
    gradients = torch.autograd.grad(y, [x, *module.parameters()], dy)
    assert {it.dtype for it in gradients} == {torch.float32}
    assert_close(
        gradients, torch.autograd.grad(expected, [rounded_x, *rounded.parameters()], dy), 0
    )


def test_only_cuda_tensors_below_float64_follow_autocast():
    module = norms.FusedLayerNorm(8, elementwise_affine=False)
    # torch.autocast would turn itself off where there is no GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            inputs = [
                torch.empty(2, 8, device="cuda", dtype=it) for it in (torch.float, torch.double)
            ]
            dtypes = [module(x).dtype for x in (*inputs, torch.empty(2, 8))]
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert dtypes == [torch.float16, torch.float64, torch.float32]


@pytest.mark.parametrize(
    ("function", "autograd_function", "count"),
    [
        ("fused_layer_norm", "FusedLayerNormFunction", 0),
        ("fused_layer_norm_affine", "FusedLayerNormAffineFunction", 2),
        ("mixed_dtype_fused_layer_norm_affine", "FusedLayerNormAffineMixedDtypesFunction", 2),
        ("fused_rms_norm", "FusedRMSNormFunction", 0),
        ("fused_rms_norm_affine", "FusedRMSNormAffineFunction", 1),
        ("mixed_dtype_fused_rms_norm_affine", "FusedRMSNormAffineMixedDtypesFunction", 1),
    ],
)
def test_functions(place, function, autograd_function, count):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 8, device=place, requires_grad=True)
    affine = [(torch.rand(3, 8, device=place) + 1).half().requires_grad_() for _ in range(count)]
    autograd_function = getattr(norms, autograd_function)
    assert "memory_efficient" in inspect.getfullargspec(autograd_function.forward).args
    for call in (getattr(norms, function), autograd_function.apply):
        for memory_efficient, mode in itertools.product(
            [(), (True,)], [nullcontext, RefusingEmpty]
        ):
            with mode():
                y = call(x, *affine, (3, 8), 1e-3, *memory_efficient)
            assert y.dtype == (torch.float16 if "mixed" in function else torch.float32)
            assert_is_norm(y, "layer" in function, [x, *affine], 4e-3 if count else 1e-5)
