"""The optimizers of fused_optim."""

import itertools

import numpy as np
import opkiln
import pytest
from support import optim
from support.devices import Cpu
from support.numerics import assert_close
from support.optim import FLOATS, Operands
from support.pairwise import pairwise, parametrize_pairwise

MOMENTS = dict(step=3, lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2)
OPTIMIZERS = {
    "adam": ("pgmv", MOMENTS),
    "lamb": ("pgmv", MOMENTS),
    "sgd": ("pgm", dict(lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.2)),
    "lion": ("pgm", dict(lr=0.1, beta1=0.81234, beta2=0.95, weight_decay=0.2)),
    "adagrad": ("pgv", dict(lr=0.1, eps=1e-3, weight_decay=0.2)),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op("fused_optim")


def make(device, name, dtype="float32", shapes=optim.SIZES, others=None, **layout):
    dtypes = {**dict.fromkeys(OPTIMIZERS[name][0], dtype), **(others or {})}
    return Operands(device, dtypes, shapes, **layout)


def check(op, name, operands, **options):
    options = {**OPTIMIZERS[name][1], **options}
    op[name](**operands.tensors, **options)
    operands.expect(getattr(optim, name), **options)


@parametrize_pairwise(name=OPTIMIZERS, dtype=[*FLOATS, "float64"], offset=[0, 1])
def test_any_size_and_alignment(op, device, name, dtype, offset):
    check(op, name, make(device, name, dtype, offset=offset))


@each_optimizer
def test_every_mix_of_dtypes_in_one_call(op, device, name):
    # Adam alone has loops for particular mixes.
    mixes = list(itertools.product(FLOATS, repeat=4)) if name == "adam" else pairwise(*[FLOATS] * 4)
    mixes.insert(5, ("float64", "bfloat16", "float32", "float16"))
    p, g, state, copy = zip(*mixes)
    operands = make(device, name, state, [2053] * len(mixes), {"p": p, "g": g, "copy_to": copy})
    check(op, name, operands, grad_multiplier=-0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", dict(adamw=False)),
        ("adam", dict(bias_correction=False, step=0)),
        ("sgd", dict(nesterov=True, dampening=0)),
        ("sgd", dict(first_step=True)),
        ("sgd", dict(decoupled=True)),
        ("sgd", dict(momentum=0)),
        ("adagrad", dict(lr_decay=0.5, step=4)),
        ("adagrad", dict(decoupled=True)),
        ("adagrad", dict(_decay_only_sum=True)),
        ("lamb", dict(adamw=False, grad_averaging=False)),
        ("lamb", dict(weight_decay=0)),
        ("lamb", dict(weight_decay=0, always_adapt=True)),
        ("lamb", dict(_eps_inside_sqrt=True, bias_correction=False, eps=0.5)),
    ],
    ids=str,
)
def test_options(op, device, name, options):
    check(op, name, make(device, name, shapes=[9, 2100]), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_subnormal_squares_and_eps_are_not_taken_for_zero(op, device, dtype):
    operands = make(device, "adam", dtype, shapes=[1030])
    tiny = np.arange(1030) % 2 * 2.0**-65
    for name, values in dict(g=0 * tiny, m=tiny, v=tiny**2).items():
        operands.replace(name, 0, values)
    check(op, "adam", operands, eps=2.0**-130, beta2=0.5)


def test_amsgrad(op, device):
    check(op, "adam", make(device, "adam", others={"max_v": FLOATS}))


def test_sgd_without_momentum_needs_no_buffer(op, device):
    operands = Operands(device, {"p": "float32", "g": "float16"}, [2100])
    check(op, "sgd", operands, momentum=0)
    with pytest.raises(TypeError, match="'m' must be given"):
        op.sgd(**operands.tensors, momentum=0.9)


@pytest.mark.parametrize("sign", [0, -1])
def test_lion_takes_the_given_sign_of_zero(op, device, sign):
    p = device.zeros(3)
    op.lion(p, device.tensor([0, 2, np.nan]), device.zeros(3), lr=1, _sign_of_zero=sign)
    np.testing.assert_array_equal(device.read(p), [-sign, -1, np.nan])


def test_lamb_clips_and_reports_its_ratios(op, device):
    operands = make(device, "lamb", shapes=[2100, 0, 40, 9, 50], others={"_update_to": "float32"})
    for index, factor in [(2, 100), (3, 0), (4, 0.01)]:
        operands.replace("p", index, operands.values["p"][index] * factor)
    options, ratios = dict(MOMENTS, lr=0.01, min_ratio=0.1, max_ratio=3), device.empty(5)
    norm = device.tensor([8])
    op.lamb(**operands.tensors, **options, grad_norm=norm, max_grad_norm=2, ratios=ratios)
    results = [optim.lamb(**operands.inputs(i), **options, grad_multiplier=0.25) for i in range(5)]
    for index, result in enumerate(results):
        operands.expect_at(index, {**result, "_update_to": result["update"]})
    assert_close(device.read(ratios), [results[0]["ratio"], 1, 3, 1, 0.1], "float32")


def test_lamb_does_not_divide_by_a_second_moment_that_underflowed_in_float16(op, device):
    p, m, v = device.tensor([1, 1], "float16"), *(device.zeros(2, "float16") for _ in "mv")
    op.lamb(p, device.tensor([1e-3, -1e-3], "float16"), m, v, step=1, lr=0.1, weight_decay=0)
    assert_close(device.read(p), [0.9, 1.1], "float16")


def test_an_empty_tensor_may_be_anywhere(op, device):
    # A launch takes 50 tensors.
    for place in (0, 49, 50, 51):
        sizes = [0 if index == place else 3 for index in range(52)]
        check(op, "adam", make(device, "adam", shapes=sizes))


@each_optimizer
def test_there_may_be_no_elements_at_all(op, device, name):
    check(op, name, make(device, name, shapes=[0, (3, 0)]))
    check(op, name, make(device, name, shapes=[]))


@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_thousands_of_tensors_each_with_its_own_step(op, device, name):
    # Blocks are slow to simulate, so there most of the tensors are empty.
    count, every = 1030, 17 if device.name == "simulator" else 1
    sizes = [index % 5 if index % every == 0 else 0 for index in range(count)]
    operands = make(device, name, shapes=sizes)
    dtypes = itertools.cycle(["float32", "int64", "float64", "int32"])
    steps = [device.tensor(index % 7, next(dtypes)) for index in range(count)]
    op[name](**operands.tensors, **MOMENTS, steps=steps)
    for index in range(count):
        options = {**MOMENTS, "step": index % 7 + 1}
        operands.expect_at(index, getattr(optim, name)(**operands.inputs(index), **options))
        assert device.read(steps[index]) == options["step"]


def test_counters_and_the_rate_may_stay_on_the_host(op, device):
    operands, steps = make(device, "adam", shapes=[5, 6]), [np.full((), 2, "f4") for _ in range(2)]
    options = {**MOMENTS, "step": 0, "lr": 7}
    op.adam(**operands.tensors, **options, steps=steps, lr_tensor=np.array(0.1))
    operands.expect(optim.adam, **MOMENTS)
    assert steps == [3, 3]


@each_optimizer
@pytest.mark.parametrize("overflow", [0, 1])
def test_loss_scaling_on_the_device(op, device, name, overflow):
    others = {"g": "float16", "copy_to": "float16", "unscaled_to": "float32"}
    operands, options = make(device, name, shapes=[9, 2100], others=others), OPTIMIZERS[name][1]
    tensors = {
        "lr_tensor": device.tensor([options["lr"]], "float64"),
        "inv_scale": device.tensor(0.125),
        "skip": device.tensor([[overflow]], "int32"),
    }
    if "step" in options:
        tensors["steps"] = [device.tensor(2), device.tensor(2)]
    op[name](**operands.tensors, **{**options, "lr": 7}, **tensors, grad_multiplier=3)
    for index in range(2):
        result = getattr(optim, name)(**operands.inputs(index), **options, grad_multiplier=3 / 8)
        result["unscaled_to"] = operands.values["g"][index] / 8
        operands.expect_at(index, {} if overflow else result)
    assert all(device.read(step) == 3 - overflow for step in tensors.get("steps", []))


@pytest.mark.parametrize("name", ["adam", "lamb"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_whose_square_overflows_leaves_the_moment_finite(op, device, name, dtype):
    operands = make(device, name, dtype, shapes=[1030])
    operands.replace("g", 0, np.full(1030, 2e19))
    check(op, name, operands, step=1, beta2=0.999)


@pytest.mark.parametrize("name", ["adam", "sgd", "lion", "adagrad"])
@pytest.mark.parametrize(("norm", "factor"), [(8, 2 / (8 + 1e-6)), (1, 1)])
def test_clipping_by_a_norm_on_the_device(op, device, name, norm, factor):
    operands, options = make(device, name, shapes=[9, 2100]), OPTIMIZERS[name][1]
    op[name](**operands.tensors, **options, _grad_norm=device.tensor(norm), _max_grad_norm=2)
    operands.expect(getattr(optim, name), **options, grad_multiplier=factor)


@each_optimizer
@pytest.mark.parametrize("master", ["float32", "float64"])
def test_a_copy_that_was_written_wins_over_its_master(op, device, name, master):
    others = {"g": "bfloat16", "copy_to": ("bfloat16", "float16")}
    operands, options = make(device, name, master, [1030, 1030], others), OPTIMIZERS[name][1]
    for index in range(2):
        operands.replace("copy_to", index, operands.values["p"][index])
        written = np.where(np.arange(1030) % 3 == 0, 7, operands.values["copy_to"][index])
        operands.replace("copy_to", index, written)
        operands.values["p"][index][::3] = 7
    op[name](**operands.tensors, **options, _follows_copy=True)
    operands.expect(getattr(optim, name), **options)


def test_lamb_takes_its_ratios_from_sums_over_all_shards(op, device):
    operands, squares = make(device, "lamb", shapes=[1030, 0, 7]), device.empty((3, 2), "float64")
    op.lamb(**operands.tensors, **MOMENTS, _squares_to=squares)
    operands.expect_unchanged()
    results = [optim.lamb(**operands.inputs(index), **MOMENTS) for index in range(3)]
    pairs = zip(operands.values["p"], results)
    assert_close(
        device.read(squares), [[p @ p, it["update"] @ it["update"]] for p, it in pairs], "float32"
    )
    op.lamb(**operands.tensors, **MOMENTS, _squares=device.tensor([[9, 4]] * 3, "float64"))
    operands.expect(optim.lamb, **MOMENTS, min_ratio=1.5, max_ratio=1.5)


def test_positions_that_share_memory_take_turns(op, device):
    size = 5000 if device.name == "simulator" else 1 << 20
    a, b, ones = device.zeros(size), device.zeros(size), device.tensor(np.ones(size))
    op.sgd([a, a, b, a], [ones, ones, a, b], lr=1)
    assert (device.read(a) == -4).all() and (device.read(b) == 2).all()


def test_overlap_is_found_among_thousands_of_tensors(op):
    size = 1 << 20
    shared, small = np.zeros(size + 1, "f4"), list(np.zeros((5000, 1), "f4"))
    p = [*small[:2047], shared[1:], shared[:size], *small[2047:]]
    op.axpby(p, [np.ones_like(each) for each in p], p, 2, 1)
    assert (shared[1:-1] == 3).all() and shared[0] == shared[-1] == 1


def test_one_counter_for_two_positions_is_refused(op, device):
    operands, step = make(device, "adam", shapes=[5, 5]), device.tensor(0)
    with pytest.raises(ValueError, match="'steps' holds one counter twice"):
        op.adam(**operands.tensors, steps=[step, step])
    operands.expect_unchanged()


def test_one_step_number_may_be_on_the_device(op, device):
    operands, step = make(device, "adam", shapes=[9]), device.tensor([3], "int32")
    op.adam(**operands.tensors, **{**MOMENTS, "step": 0}, step_tensor=step)
    operands.expect(optim.adam, **MOMENTS)
    assert device.read(step) == 3


def test_dense_tensors_with_equal_strides_count_as_flat(op, device):
    check(op, "adam", make(device, "adam", shapes=[(2, 3, 4, 5)], strides=(60, 1, 15, 3)))


@pytest.mark.parametrize(
    ("argument", "values", "dtype", "error", "message"),
    [
        ("g", [1] * 5, "int32", TypeError, "'g' must have the dtype"),
        ("v", [1] * 4, "float32", ValueError, "'v' must have as many elements as 'p'"),
        ("skip", [0, 0], "int32", ValueError, "'skip' must be contiguous, with a length of 1"),
        ("lr_tensor", [1], "float16", TypeError, "'lr_tensor' must have the dtype"),
        ("ratios", [1, 1], "float32", ValueError, "'ratios' must be contiguous, with a length"),
        ("steps", [], "float32", ValueError, "'steps' must be contiguous, with a length of 1"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(
    op, device, argument, values, dtype, error, message
):
    operands, step = make(device, "lamb", shapes=[5]), device.tensor(0)
    with pytest.raises(error, match=message):
        op.lamb(**{**operands.tensors, "steps": step, argument: device.tensor(values, dtype)})
    operands.expect_unchanged()
    assert device.read(step) == 0


def test_the_step_number_is_not_assumed(op):
    with pytest.raises(ValueError, match="'step' is 0, but must be at least 1"):
        op.adam(**make(Cpu(), "adam", shapes=[5]).tensors)


def test_host_memory_does_not_reach_a_kernel(op, cuda_device):
    operands = make(cuda_device, "lamb", shapes=[5])
    skip = cuda_device.tensor(0)
    for name, size in [("g", 5), ("found_inf", 1), ("steps", 1)]:
        with pytest.raises(ValueError, match=f"'{name}' must be on the same device"):
            op.lamb(**{**operands.tensors, name: np.zeros(size, "f4")}, step=1, skip=skip)
    operands.expect_unchanged()
