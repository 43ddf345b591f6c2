"""The functions that stand in for native ones, called by position and checked against float64."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from opkiln._frameworks import amp_c, fused_layer_norm_cuda
from opkiln._frameworks.colossalai import cpu_adam as colossalai_cpu
from opkiln._frameworks.colossalai import fused_optim as colossalai_fused
from opkiln._frameworks.colossalai import layer_norm as colossalai_norm
from opkiln._frameworks.deepspeed import cpu_adam, cpu_lion, fused_lamb, fused_lion
from support import optim
from support.norm_situations import RefusingEmpty
from support.norms import reference
from support.numerics import assert_close

LR, BETA1, BETA2, EPS, STEP, DECAY = 0.05, 0.8, 0.9, 1e-3, 3, 0.1
ADAM = dict(lr=LR, beta1=BETA1, beta2=BETA2, eps=EPS, step=STEP, weight_decay=DECAY)
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def wide(tensor):
    return tensor.detach().double().cpu().numpy()


def check(tensor, expected, scale=2):
    assert_close(wide(tensor), expected, str(tensor.dtype)[len("torch.") :], scale=scale)


class Lists:
    """Random tensors of two shapes for each name, and their first values."""

    def __init__(self, place, names, **dtypes):
        torch.manual_seed(0)
        self.place, self.flag = place, torch.zeros(1, dtype=torch.int32, device=place)
        draw = {name: torch.rand if name == "v" else torch.randn for name in names.split()}
        self.tensors = {
            name: [random(shape).to(place, dtypes.get(name, FLOAT)) for shape in ((37,), (5, 3))]
            for name, random in draw.items()
        }
        self.before = [
            {name: wide(each[index]).copy() for name, each in self.tensors.items()}
            for index in range(2)
        ]

    def number(self, *values, dtype=FLOAT):
        return torch.tensor(values, dtype=dtype, device=self.place)

    def apply(self, function, *arguments):
        return function(65536, self.flag, list(self.tensors.values()), *arguments)

    def expect(self, formula):
        """`formula` gives what changes, from the first values. All else must be as it was."""
        for index, before in enumerate(self.before):
            after = {**before, **formula(**before)}
            for name, each in self.tensors.items():
                check(each[index], after[name])

    def norms(self, name):
        return np.array([np.linalg.norm(before[name]) for before in self.before])


@pytest.mark.parametrize("mode", [0, True])
@pytest.mark.parametrize("divisor", [(), (-1,), (4,)])
def test_adam_ignores_the_flag_and_takes_a_divisor(place, mode, divisor):
    lists = Lists(place, "g p m v", g=HALF)
    lists.flag += 1
    function = colossalai_fused.multi_tensor_adam
    lists.apply(function, lists.number(LR)[0], BETA1, BETA2, EPS, STEP, mode, 1, DECAY, *divisor)
    multiplier = 0.25 if divisor == (4,) else 1
    lists.expect(lambda **x: optim.adam(**x, **ADAM, adamw=mode, grad_multiplier=multiplier))


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("has_master", [False, True])
def test_capturable_adam(place, has_master, skip):
    lists = Lists(place, "g p m v" + " master" * has_master, g=BFLOAT, p=BFLOAT)
    lists.flag += skip
    function = getattr(amp_c, "multi_tensor_adam_capturable" + "_master" * has_master)
    lr, step = lists.number(LR), lists.number(STEP, dtype=torch.int32)
    lists.apply(function, lr, BETA1, BETA2, EPS, step, 1, 1, DECAY, lists.number(0.25))

    def formula(g, p, m, v, master=None):
        result = optim.adam(p if master is None else master, g / 4, m, v, **ADAM)
        return {} if skip else {**result, "g": g / 4, "master": result["p"]}

    lists.expect(formula)


@pytest.mark.parametrize(("nesterov", "first", "late"), [(0, 0, 0), (1, 0, 1), (0, 1, 0)])
def test_sgd(place, nesterov, first, late):
    lists = Lists(place, "g p m copy", g=HALF, copy=HALF)
    arguments = DECAY, 0.9, 0.2, LR, nesterov, first, late, 0.5
    lists.apply(amp_c.multi_tensor_sgd, *arguments)
    lists.flag += 1
    lists.apply(amp_c.multi_tensor_sgd, *arguments)

    def formula(g, p, m, copy):
        change = 0.5 * g + (0 if late else DECAY * p)
        m = change if first else 0.9 * m + 0.8 * change
        p = p - LR * ((change + 0.9 * m if nesterov else m) + (DECAY * p if late else 0))
        return {"p": p, "m": m, "copy": p}

    lists.expect(formula)


@pytest.mark.parametrize("mode", [0, 1])
def test_adagrad(place, mode):
    lists = Lists(place, "g p v")
    lists.apply(amp_c.multi_tensor_adagrad, LR, EPS, mode, DECAY)
    lists.expect(lambda **x: optim.adagrad(**x, lr=LR, eps=EPS, weight_decay=DECAY, decoupled=mode))


@pytest.mark.parametrize(("mode", "norm_type"), [(0, 2), (1, 0)])
def test_novograd(place, mode, norm_type):
    lists = Lists(place, "g p m")
    norms, expected = lists.number(2, 2), []
    arguments = norms, LR, BETA1, BETA2, EPS, STEP, 1, DECAY, 1, mode, norm_type
    lists.apply(amp_c.multi_tensor_novograd, *arguments)

    def formula(g, p, m):
        squared = BETA2 * 4 + (1 - BETA2) * (g * g).sum()
        expected.append(squared**0.5 if norm_type else BETA2 * 2 + (1 - BETA2) * abs(g).max())
        spread = expected[-1] / (1 - BETA2**STEP) ** 0.5 + EPS
        m = BETA1 * m + (1 - BETA1) * (g if mode else g / spread + DECAY * p)
        change = m / (1 - BETA1**STEP)
        return {"m": m, "p": p - LR * (change / spread + DECAY * p if mode else change)}

    lists.expect(formula)
    check(norms, expected)


def lamb(g, p, m, v, multiplier=0.25, **options):
    result = optim.lamb(p, g * multiplier, m, v, **{**ADAM, **options})
    return {**result, "g": result["update"], "copy": result["p"]}


@pytest.mark.parametrize(("mode", "decay", "always"), [(0, DECAY, None), (1, 0, 0), (1, 0, 1)])
def test_lamb_leaves_its_update_in_the_gradient(place, mode, decay, always):
    lists = Lists(place, "g p m v")
    arguments = LR, BETA1, BETA2, EPS, STEP, 1, decay, 0, mode, lists.number(8), 2, always
    lists.apply(amp_c.multi_tensor_lamb, *arguments)
    options = dict(adamw=mode, weight_decay=decay, always_adapt=always, grad_averaging=False)
    lists.expect(lambda **x: lamb(**x, **options))


@pytest.mark.parametrize("skip", [0, 1])
def test_mixed_precision_lamb(place, skip):
    lists = Lists(place, "g p m v copy", g=HALF, copy=HALF)
    lists.flag += skip
    one = lists.number
    arguments = one(LR), BETA1, BETA2, EPS, one(STEP, dtype=torch.int32), 1, DECAY, 1, 1
    lists.apply(amp_c.multi_tensor_lamb_mp, *arguments, one(8), one(4), False, one(0), one(0.5))
    lists.expect(lambda copy, **x: {} if skip else lamb(**x))


def test_lamb_in_two_stages(place):
    lists = Lists(place, "g p m v update")
    arguments = lists.number(DECAY, DECAY), STEP, BETA1, BETA2, EPS, lists.number(8), 2
    lists.apply(amp_c.multi_tensor_lamb_stage1_cuda, *arguments)
    pair = lists.tensors["p"], lists.tensors["update"]
    norms = [amp_c.multi_tensor_l2norm(0, lists.flag, [each], True)[1] for each in pair]
    amp_c.multi_tensor_lamb_stage2_cuda(0, lists.flag, pair, *norms, LR, DECAY, False)
    lists.expect(lambda update, **x: {**lamb(**x), "g": x["g"]})


def test_norms_of_lists(place):
    lists = Lists(place, "x", x=HALF)
    expected = lists.norms("x")
    total, each = lists.apply(amp_c.multi_tensor_l2norm, None)
    assert (total.dtype, each.shape) == (FLOAT, (0,))
    check(total, [np.linalg.norm(expected)])
    check(lists.apply(amp_c.multi_tensor_l2norm_mp, True)[1], expected)
    check(lists.apply(amp_c.multi_tensor_unscale_l2norm, lists.number(0.5), True)[1], expected / 2)
    lists.expect(lambda x: {})
    x = lists.tensors["x"]
    check(amp_c.multi_tensor_l2norm_scale(0, lists.flag, [x, x], 2, True)[1], expected)
    lists.expect(lambda x: {"x": 2 * x})
    assert lists.flag.item() == 0
    x[1][0, 0] = np.inf
    # fairseq's flag has two dimensions.
    amp_c.multi_tensor_l2norm(0, lists.flag.view(1, 1), [x], False)
    assert lists.flag.item() == 1
    assert lists.apply(amp_c.multi_tensor_l2norm_mp, False)[0].item() == 0


@pytest.mark.parametrize(("checked", "flag"), [(-1, 1), (0, 0), (1, 1)])
def test_scale_and_axpby(place, checked, flag):
    lists = Lists(place, "x y out", x=HALF)
    lists.apply(amp_c.multi_tensor_axpby, 2, -3, checked)
    lists.expect(lambda x, y, out: {"out": 2 * x - 3 * y})
    x, y, out = lists.tensors.values()
    assert amp_c.multi_tensor_scale(0, lists.flag, [x, out], 5) is None
    lists.expect(lambda x, y, out: {"out": 5 * x})
    y[0][3] = np.nan
    lists.apply(amp_c.multi_tensor_axpby, 2, -3, checked)
    assert lists.flag.item() == flag
    amp_c.multi_tensor_scale(0, lists.flag, [y, out], 5)
    assert lists.flag.item() == 1


def test_loss_scale_with_hysteresis(place):
    scale = torch.tensor([8.0], device=place)
    growth, patience = (torch.tensor([n], dtype=torch.int32, device=place) for n in (0, 2))
    scales = []
    for overflow in (1, 1, 0, 0, 1):
        found = torch.full_like(scale, overflow)
        scales.append(amp_c.update_scale_hysteresis(scale, growth, patience, found, 2, 0.25, 2, 2))
        scales[-1] = scales[-1].item()
    assert scales == [8, 2, 2, 4, 4]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_layout_is_updated_in_place(place, mode):
    lists = Lists(place, "g p m v")
    p = lists.tensors["p"]
    p[0] = torch.zeros(37, 2, device=place)[:, 1].copy_(p[0]).requires_grad_()
    p[1] = p[1].T.contiguous().T
    with mode():
        lists.apply(amp_c.multi_tensor_adam, LR, BETA1, BETA2, EPS, STEP, 1, 1, DECAY)
    lists.expect(lambda **x: optim.adam(**x, **ADAM))


def test_bad_calls_raise_runtime_errors_and_change_nothing():
    lists = Lists("cpu", "g p m v")
    g, p, m, v = lists.tensors.values()
    for tensors, message in [
        ([g, p, m], "expected 4 lists of tensors, but got 3"),
        ([g, p, m, v[:1]], "'v' has 1 tensors, but 'p' has 2"),
        ([g[::-1], p, m, v], "as many elements"),
        ([[it.int() for it in g], p, m, v], "must have the dtype"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            amp_c.multi_tensor_adam(0, lists.flag, tensors, LR, BETA1, BETA2, EPS, 1, 1, 1, 0)
    with pytest.raises(RuntimeError, match="call create_adam"):
        cpu_adam.adam_update(-5, 1, LR, BETA1, BETA2, EPS, 0, True, p[0], g[0], m[0], v[0])
    with pytest.raises(RuntimeError, match=r"normalized_shape \(5,\)"):
        fused_layer_norm_cuda.forward(p[1], [5], EPS)
    lists.expect(lambda **_: {})


@pytest.mark.parametrize("dtype", [FLOAT, HALF, BFLOAT])
def test_colossalai_cpu_adam_unscales_narrow_gradients(dtype):
    lists = Lists("cpu", "p g m v", g=dtype)
    optimizer = colossalai_cpu.CPUAdamOptimizer(1, 0, 0, 1, 1, False)
    for row in zip(*lists.tensors.values()):
        optimizer.step(torch.tensor(3.0), LR, BETA1, BETA2, EPS, DECAY, True, *row, 8)
    lists.expect(lambda **x: optim.adam(**x, **ADAM, adamw=False, grad_multiplier=1 / 8))


def test_deepspeed_adam_copies_and_rolls_back(place):
    lists, numbers = Lists("cpu", "p g m v"), (7, STEP, LR, BETA1, BETA2, EPS, DECAY, True)
    assert cpu_adam.create_adam(7, 1, 0, 0, 1, 1, True, False) == 0
    for row in zip(*lists.tensors.values()):
        copy = torch.empty(row[0].numel(), dtype=HALF, device=place)
        assert cpu_adam.adam_update_copy(*numbers, *row, copy) == 0
        assert torch.equal(copy.cpu(), row[0].flatten().half())
        assert cpu_adam.adam_rollback(*numbers, row[0].half(), *row[1:]) == -1
    lists.expect(lambda **x: optim.adam(**x, **ADAM))
    for row in zip(*lists.tensors.values()):
        assert cpu_adam.adam_rollback(*numbers, *row) == 0
    lists.expect(lambda **_: {})
    assert cpu_adam.destroy_adam(7) == cpu_adam.destroy_adam(7) == 0


def test_deepspeed_lion_never_has_a_sign_of_zero(place):
    p, g, m = torch.zeros(3, 4)
    cpu_lion.lion_update(0, 1, 0.5, BETA1, BETA2, 0, p, g, m)
    assert p.tolist() == [-0.5] * 4
    p, g, m = torch.zeros(3, 4, device=place)
    fused_lion.multi_tensor_lion(0, None, [[g], [p], [m]], 0.5, BETA1, BETA2, 1, 0)
    assert p.tolist() == [0.5] * 4


def test_deepspeed_lamb_clamps_and_returns_its_ratio(place):
    lists = Lists(place, "p copy m v g", g=HALF, copy=HALF)
    for row in zip(*lists.tensors.values()):
        ratio = fused_lamb.lamb(*row, LR, BETA1, BETA2, 0.125, 0.01, EPS, 4, STEP, 0, 1, DECAY)
        assert ratio.tolist() == [0.125]

    def formula(p, copy, m, v, g):
        m, v = BETA1 * m + (1 - BETA1) * g / 4, BETA2 * v + (1 - BETA2) * (g / 4) ** 2
        rate = LR * (1 - BETA2**STEP) ** 0.5 / (1 - BETA1**STEP) * 0.125
        p = p - rate * (m / np.sqrt(v + EPS) + DECAY * p)
        return {"p": p, "copy": p, "m": m, "v": v}

    lists.expect(formula)


@pytest.mark.parametrize("from_output", [(), (True,)], ids=["old signature", "memory efficient"])
@pytest.mark.parametrize("variant", ["", "_affine", "_affine_mixed_dtypes"])
@pytest.mark.parametrize("prefix", ["", "rms_"])
@pytest.mark.parametrize("mode", [nullcontext, RefusingEmpty], ids=["kernels", "dispatch mode"])
def test_norm_functions(place, prefix, variant, from_output, mode):
    torch.manual_seed(0)
    shape, narrow = torch.Size([3, 8]), HALF if "mixed" in variant else FLOAT
    x, dy = torch.randn(2, 2, 5, 3, 8, device=place)
    affine = [*(torch.rand(2, 3, 8, device=place) + 1).to(narrow)][
        : len(variant) and 2 - bool(prefix)
    ]
    forward = getattr(fused_layer_norm_cuda, f"{prefix}forward{variant}")
    backward = getattr(fused_layer_norm_cuda, f"{prefix}backward{variant[:7]}")
    with mode():
        y, *statistics = forward(x, shape, *affine, 1e-5)
        dy, saved = dy.to(narrow), y if from_output else x
        gradients = backward(dy, *statistics, saved, shape, *affine, 1e-5, *from_output)
    gradients = gradients if affine else [gradients]
    assert y.dtype == narrow
    assert [it.dtype for it in gradients] == [it.dtype for it in (saved, *affine)]

    weight, bias = [*(wide(it).ravel() for it in affine), *[1, 0][len(affine) :]]
    rows, row_gradients = wide(x).reshape(10, 24), wide(dy).reshape(10, 24)
    expected = reference("rms_norm" if prefix else "layer_norm", rows, weight, bias, row_gradients)
    names = "y", *["mean", "rstd"][bool(prefix) :], "dx", "dweight", "dbias"
    for name, actual in zip(names, (y, *statistics, *gradients)):
        value, scale = expected[name]
        assert name not in ("mean", "rstd") or (actual.shape, actual.dtype) == ((10,), FLOAT)
        check(actual.reshape(value.shape), value, 2 * scale)


@pytest.mark.parametrize("prefix", ["", "rms_"])
def test_a_backward_pass_from_the_output_with_a_zero_weight(place, prefix, monkeypatch):
    monkeypatch.setattr(fused_layer_norm_cuda, "_uses_output", None)
    x, dy = torch.randn(2, 6, 8, device=place)
    affine = [*torch.rand(1 if prefix else 2, 8, device=place) + 1]
    affine[0][3] = 0
    forward = getattr(fused_layer_norm_cuda, f"{prefix}forward_affine")
    backward = getattr(fused_layer_norm_cuda, f"{prefix}backward_affine")
    y, *_, invvar = forward(x.requires_grad_(), [8], *affine, 1e-5)
    no_mean = [] if prefix else [None]
    gradients = backward(dy, *no_mean, invvar, y, [8], *affine, 1e-5, True)
    weight, bias = [*map(wide, affine), 0][:2]
    expected = reference("rms_norm" if prefix else "layer_norm", wide(x), weight, bias, wide(dy))
    for name, actual in zip(("dx", "dweight", "dbias"), gradients):
        check(actual, expected[name][0], 2 * expected[name][1])
    # As after hooks that move the saved tensors elsewhere.
    with pytest.raises(RuntimeError, match="memory_efficient=False"):
        backward(dy, *no_mean, invvar.clone(), y, [8], *affine, 1e-5, True)


def test_colossalai_layer_norm_has_the_weights_dtype(place):
    x, weight = torch.randn(4, 8, device=place), torch.ones(8, dtype=BFLOAT, device=place)
    y, _, _ = colossalai_norm.forward_affine(x, (8,), weight, weight, 1e-5)
    assert y.dtype == BFLOAT
    check(y, wide(torch.nn.functional.layer_norm(x.double(), (8,))) + 1)
