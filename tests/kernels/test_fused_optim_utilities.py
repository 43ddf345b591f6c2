"""fused_optim's norms and scaling, and the functions that serve other frameworks' interfaces."""

import numpy as np
import opkiln
import pytest
from support import optim
from support.numerics import assert_close
from support.optim import FLOATS, Operands

MOMENTS = dict(step=3, beta1=0.8, beta2=0.95, eps=1e-3)
ALL_FLOATS = (*FLOATS, "float64")
each_precision = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op("fused_optim")


def l2norm(op, device, tensors, **options):
    total, each = device.empty(1), device.empty(len(tensors))
    op.l2norm(tensors, total, each, **options)
    return device.read(total)[0], device.read(each)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", [*ALL_FLOATS, ALL_FLOATS], ids=str)
def test_l2norm(op, device, dtype, offset):
    operands, flag = Operands(device, {"x": dtype}, offset=offset), device.zeros(1, "int32")
    inv_scale = device.tensor([0.5])
    total, each = l2norm(op, device, operands.tensors["x"], inv_scale=inv_scale, found_inf=flag)
    expected = [np.linalg.norm(x) / 2 for x in operands.values["x"]]
    assert_close(each, expected, "float32")
    assert_close(total, np.linalg.norm(expected), "float32")
    assert device.read(flag) == 0
    operands.expect_unchanged()


def test_l2norm_of_nothing_is_zero(op, device):
    assert l2norm(op, device, [])[0] == 0
    assert l2norm(op, device, [device.zeros(0)])[0] == 0


def test_l2norm_of_a_long_tensor_is_accurate_and_repeatable(op, device):
    # More blocks than the gathering kernel has threads.
    x = Operands(device, {"x": "bfloat16"}, [600_000])
    results = {l2norm(op, device, x.tensors["x"])[0] for _ in range(2)}
    assert_close([*results], [np.linalg.norm(x.values["x"][0])], "float32")


@pytest.mark.parametrize(("bad", "place"), [(np.inf, 0), (-np.inf, 2047), (np.nan, 2052)])
def test_a_value_that_is_not_finite_raises_the_flag(op, device, bad, place):
    values = np.ones(2053)
    clean, out = device.tensor(values, "float16"), device.empty(2053)
    values[place] = bad
    spoilt = device.tensor(values, "float16")

    def flags(function, *arguments, **options):
        flag = device.zeros(1, "int32")
        function(*arguments, **options, found_inf=flag)
        return device.read(flag)[0] == 1

    assert flags(op.l2norm, [clean, spoilt], device.empty(1))
    assert flags(op.scale, spoilt, out, 0)
    assert flags(op.axpby, clean, spoilt, out, 1, 1)
    assert flags(op.axpby, spoilt, clean, out, 1, 1, check_y=False)
    assert not flags(op.axpby, clean, spoilt, out, 1, 1, check_y=False)
    assert not flags(op.axpby, spoilt, clean, out, 1, 1, check_x=False)
    assert flags(op.lamb, clean, spoilt, device.zeros(2053), device.zeros(2053), step=1)


def test_only_inputs_raise_the_flag_and_nothing_clears_it(op, device):
    for before in (0, 1):
        out, flag = device.empty(2, "float16"), device.tensor([before])
        op.scale(device.tensor([1e4, -0.0]), out, 1e3, flag)
        assert device.read(out).tobytes() == np.array([np.inf, -0.0]).tobytes()
        assert device.read(flag) == before


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("source", ALL_FLOATS)
def test_scale_and_axpby(op, device, source, offset):
    out = ALL_FLOATS if source == "float64" else FLOATS
    sizes = [2053, 2053, 2053, 0, 8200, 1]
    operands = Operands(device, {"x": source, "out": out}, sizes, offset=offset)
    op.scale(**operands.tensors, factor=0.3)
    operands.expect(lambda x: {"out": 0.3 * x})
    operands = Operands(device, {"x": source, "y": FLOATS[::-1], "out": out}, sizes, offset=offset)
    op.axpby(**operands.tensors, a=0.3, b=-1.1)
    operands.expect(lambda x, y: {"out": 0.3 * x - 1.1 * y})


def test_scale_works_in_place(op, device):
    operands = Operands(device, {"x": FLOATS})
    op.scale(operands.tensors["x"], operands.tensors["x"], 0.3)
    operands.expect(lambda x: {"x": 0.3 * x})


@each_precision
def test_rollback_undoes_a_step(op, device, dtype):
    operands = Operands(device, dict.fromkeys("pgmv", dtype), [9, 2100])
    options = dict(MOMENTS, lr=0.1, weight_decay=0.2)
    op.adam(**operands.tensors, **options)
    op._adam_rollback(**operands.tensors, **options)
    operands.expect(lambda p, g, m, v: {"p": p, "m": m, "v": v})


def test_rollback_of_a_first_step_leaves_no_negative_squares_and_no_nan(op, device):
    g = np.append(np.linspace(0.1, 9, 200), np.nan)
    tensors = [device.tensor(np.ones(201)), device.tensor(g), device.zeros(201), device.zeros(201)]
    options = dict(MOMENTS, step=1, lr=0.1, weight_decay=0)
    op.adam(*tensors, **options)
    op._adam_rollback(*tensors, **options)
    assert_close(device.read(tensors[0]), [1] * 200 + [0], "float32")
    assert (device.read(tensors[3])[:200] >= 0).all()


@each_precision
@pytest.mark.parametrize(("decoupled", "use_largest"), [(True, False), (False, True)])
def test_novograd(op, device, dtype, decoupled, use_largest):
    operands = Operands(device, dict.fromkeys("pgm", dtype), [9, 8200])
    before, norms = [2, 50], device.tensor([2, 50], dtype)
    modes = dict(bias_correction=True, grad_averaging=True, use_largest=use_largest)
    options = dict(MOMENTS, lr=0.1, weight_decay=0.2, decoupled=decoupled, **modes)
    op._novograd(**operands.tensors, norms=norms, **options)
    for index in range(2):
        p, g, m = operands.inputs(index).values()
        norm = np.sqrt(0.95 * before[index] ** 2 + 0.05 * (g * g).sum())
        if use_largest:
            norm = 0.95 * before[index] + 0.05 * np.abs(g).max()
        spread = norm / np.sqrt(1 - 0.95**3) + 1e-3
        m = 0.8 * m + 0.2 * (g if decoupled else g / spread + 0.2 * p)
        update = m / (1 - 0.8**3) / spread + 0.2 * p if decoupled else m / (1 - 0.8**3)
        operands.expect_at(index, {"p": p - 0.1 * update, "m": m})
        assert_close(device.read(norms)[index], norm, dtype)


@each_precision
def test_lamb_in_two_stages(op, device, dtype):
    operands = Operands(device, dict.fromkeys([*"pgmv", "update"], dtype), [9, 2100])
    p, update, decays = operands.tensors["p"], operands.tensors["update"], [0.25, 0.5]
    clipping = dict(grad_norm=device.tensor([4]), max_grad_norm=2)
    op._lamb_stage1(**operands.tensors, decays=device.tensor(decays), **MOMENTS, **clipping)
    norms = [device.empty(2, dtype), device.empty(2, dtype)]
    for tensors, each in zip([p, update], norms):
        op.l2norm(tensors, device.empty(1), each)
    op._lamb_stage2(p, update, *norms, lr=0.1, adapts=True)
    for index, decay in enumerate(decays):
        options = dict(MOMENTS, lr=0.1, weight_decay=decay, grad_multiplier=0.5)
        operands.expect_at(index, optim.lamb(**operands.inputs(index), **options))


def test_the_loss_scale_follows_overflows_with_hysteresis(op, device):
    def scales(start, overflows):
        scale, trackers = device.tensor([start]), [device.tensor([n], "int32") for n in (0, 2)]
        for overflow in overflows:
            op._update_scale_hysteresis(scale, *trackers, device.tensor([overflow]), 4, 0.5, 2, 2)
            yield device.read(scale)[0]

    assert list(scales(8, [0, 1, 0, 0, 1, 1, 1, 0, 1])) == [8, 8, 8, 32, 32, 16, 8, 8, 8]
    assert list(scales(2.0**127, [0, 0])) == [2.0**127] * 2
