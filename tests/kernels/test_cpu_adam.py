import itertools
from pathlib import Path

import numpy as np
import opkiln
import pytest
from support import optim
from support.devices import Cpu
from support.numerics import assert_close, decode, rounded
from support.optim import FLOATS, Operands
from support.pairwise import pairwise

OPTIONS = dict(step=3, lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2)
NARROWER = {"x86-64": "avx2", "x86-64-v3": "avx512vl"}
FLOAT32 = dict.fromkeys("pgmv", "float32")


def cpu_targets():
    """The best that this CPU runs, and on x86 each narrower vector as well."""
    features = Path("/proc/cpuinfo").read_text().split()
    narrower = [name for name, wider in NARROWER.items() if wider in features]
    return [None, *(pytest.param(name, marks=pytest.mark.extended) for name in narrower)]


@pytest.fixture(scope="module", params=cpu_targets())
def step(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setenv("OPKILN_CPU", request.param)
        return opkiln.load_op("cpu_adam").step


def check(step, operands, /, **options):
    step(**operands.tensors, **{**OPTIONS, **options})
    operands.expect(optim.adam, **{**OPTIONS, **options})


@pytest.mark.parametrize("adamw", [True, False])
def test_every_mix_of_dtypes_in_one_call(step, adamw):
    # A parameter, its gradient and its state choose the loop together.
    mixes = [(p, g, m, m, g) for p, g, m in itertools.product(FLOATS, repeat=3)]
    mixes += pairwise(*[FLOATS] * 5)
    dtypes = dict(zip([*"pgmv", "copy_to"], zip(*mixes)))
    check(step, Operands(Cpu(), dtypes, [77] * len(mixes)), adamw=adamw, grad_multiplier=0.25)


@pytest.mark.parametrize("offset", [0, 1, 3])
@pytest.mark.parametrize(
    "dtypes",
    [
        *(dict.fromkeys("pgmv", dtype) for dtype in FLOATS),
        {**FLOAT32, "g": "bfloat16", "copy_to": "bfloat16"},
    ],
    ids=[*FLOATS, "offload"],
)
def test_any_size_and_alignment(step, dtypes, offset):
    sizes = [*range(70), *optim.SIZES, 3 * 32768]
    check(step, Operands(Cpu(), dtypes, sizes, offset=offset), grad_multiplier=-2)


@pytest.mark.parametrize(
    "options", [{"step": 1}, {"step": 2**40}, {"bias_correction": False}, {"beta1": 0, "eps": 0}]
)
def test_options(step, options):
    check(step, Operands(Cpu(), FLOAT32), **options)


@pytest.mark.parametrize("power", [-80, -24, 24, 80])
def test_a_multiplier_brings_a_gradient_into_range_before_it_is_squared(step, power):
    operands = Operands(Cpu(), dict.fromkeys("pgmv", "bfloat16"), [100])
    operands.replace("g", 0, operands.values["g"][0] / 2.0**power)
    check(step, operands, grad_multiplier=2.0**power)


def test_a_hundred_steps_on_numpy_arrays_follow_float64(step):
    random = np.random.default_rng(0)
    p, m, v = (
        random.normal(size=(9, 11)).astype("f4"),
        np.zeros((9, 11), "f4"),
        np.zeros((9, 11), "f4"),
    )
    state = {"p": p.astype("f8"), "m": 0, "v": 0}
    defaults = dict(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0)
    for number in range(1, 101):
        g = random.normal(size=p.shape).astype("f4")
        g.flags.writeable = False
        step(p, g, m, v, step=number)
        state = optim.adam(g=g.astype("f8"), step=number, **state, **defaults)
    assert_close(p, state["p"], "float32", scale=1)
    assert_close(v, state["v"], "float32", rtol=1e-5)


def test_an_element_does_not_depend_on_where_a_tensor_is_cut(step):
    whole = np.random.default_rng(0).uniform(size=(4, 1000)).astype("f4")
    cut = whole.copy()
    step(*whole, **OPTIONS)
    step(*(np.split(row, [3, 20, 517]) for row in cut), **OPTIONS)
    np.testing.assert_array_equal(cut, whole)


def test_dense_tensors_with_equal_strides_count_as_flat(step):
    check(step, Operands(Cpu(), FLOAT32, [(2, 3, 4, 5)], strides=(60, 1, 15, 3)))


def test_bytes_need_no_alignment(step):
    rows = [np.zeros(401, "u1")[1:].view("f4") for _ in range(4)]
    rows[1][:] = 1
    step(*rows, step=1, lr=0.5)
    assert_close(rows[0], np.full(100, -0.5), "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_exactly(step, dtype):
    bits = np.arange(2**16, dtype="u2")
    values = decode(bits if dtype == "bfloat16" else bits.view("f2"), dtype)
    m = np.zeros(bits.size, "f4")
    step(m.copy(), Cpu().tensor(values, dtype), m, m.copy(), step=1, beta1=0)
    np.testing.assert_array_equal(m, values)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_copies_round_to_nearest_even(step, dtype):
    # Every sign, exponent and leading mantissa, each at a tie and on both sides of it.
    ties = np.arange(2**20, dtype="u4") << 12
    p = np.concatenate([ties - 1, ties, ties + 1]).view("f4")
    expected = rounded(p, dtype)
    copy = Cpu().zeros(p.shape, dtype)
    step(p, *np.zeros((3, p.size), "f4"), step=1, copy_to=copy)
    np.testing.assert_array_equal(Cpu().read(copy), expected)


def test_the_bfloat16_loop_rounds_like_the_general_one(step):
    # With beta1 at a half, many of the new moments are ties.
    options = {**OPTIONS, "beta1": 0.5}
    dtypes = dict.fromkeys("pgmv", "bfloat16")
    special, general = Operands(Cpu(), dtypes), Operands(Cpu(), {**dtypes, "copy_to": "float32"})
    step(**special.tensors, **options)
    step(**general.tensors, **options)
    for name in "pmv":
        np.testing.assert_array_equal(special.read(name, -1), general.read(name, -1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_stay_in_their_elements(step, dtype):
    operands = Operands(Cpu(), dict.fromkeys("pgmv", dtype), [4])
    operands.replace("g", 0, [np.nan, np.inf, 1, 1])
    operands.replace("p", 0, [1, 1, -np.inf, 1])
    step(**operands.tensors, step=1, lr=0)
    np.testing.assert_array_equal(operands.read("p"), [np.nan, np.nan, -np.inf, 1])
    assert np.isfinite(operands.read("m")[2:]).all()


def test_the_copy_may_overwrite_the_gradient(step):
    operands = Operands(Cpu(), {**FLOAT32, "g": "bfloat16"}, [100])
    step(**operands.tensors, copy_to=operands.tensors["g"], **OPTIONS)
    expected = optim.adam(**operands.inputs(0), **OPTIONS)
    operands.expect_at(0, {**expected, "g": expected["p"]})


def test_empty_lists_are_allowed(step):
    assert step([], [], [], [], step=1) is None


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("name", "tensor", "error", "message"),
    [
        ("g", np.ones((4, 6)), TypeError, r"'g'\[1\] must have the dtype float32, float16 or bf"),
        ("p", np.ones((4, 6), "i4"), TypeError, r"'p'\[1\] must have the dtype"),
        ("v", np.ones(23, "f4"), ValueError, r"'v'\[1\] must have as many elements as 'p'"),
        ("copy_to", np.ones(25, "f2"), ValueError, r"'copy_to'\[1\] must have as many elements"),
        ("m", np.ones((4, 12), "f4")[:, ::2], ValueError, r"'m'\[1\] has gaps.*contiguous"),
        ("m", np.ones((4, 6), "f4")[::-1], ValueError, r"'m'\[1\].*contiguous"),
        ("g", np.broadcast_to(np.float32(1), (4, 6)), ValueError, r"'g'\[1\] has gaps or repeats"),
        ("g", np.ones((6, 4), "f4").T, ValueError, r"'g'\[1\] must have the same layout"),
        ("v", None, TypeError, r"'v'\[1\] must not be None"),
        ("m", read_only(np.ones((4, 6), "f4")), ValueError, r"\bm\b.*read-only"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(step, name, tensor, error, message):
    operands = Operands(Cpu(), {**FLOAT32, "copy_to": "float16"}, [5, (4, 6)])
    with pytest.raises(error, match=message):
        step(**{**operands.tensors, name: [operands.tensors[name][0], tensor]}, **OPTIONS)
    operands.expect_unchanged()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step", 0),
        ("lr", np.nan),
        ("beta1", 1),
        ("beta2", -0.1),
        ("eps", -1),
        ("weight_decay", np.inf),
        ("grad_multiplier", np.inf),
        ("m", []),
    ],
)
def test_a_bad_option_is_named_and_nothing_changes(step, name, value):
    operands = Operands(Cpu(), FLOAT32, [5])
    with pytest.raises(ValueError, match=f"'{name}' (is|has)"):
        step(**{**operands.tensors, **OPTIONS, name: value})
    operands.expect_unchanged()


def test_state_must_not_share_memory(step):
    p, g, state = np.ones(8, "f4"), np.ones(8, "f4"), np.zeros(15, "f4")
    for m, v in [(state[:8], state[:8]), (state[:8], state[7:])]:
        with pytest.raises(ValueError, match="'v' must not share memory with 'm'"):
            step(p, g, m, v, step=1)
    assert not state.any()


def test_a_parameter_that_is_listed_twice_takes_two_steps(step):
    p, g, m, v, other_m, other_v = np.zeros((6, 1 << 16), "f4")
    g[:] = 1
    # The second chunk of one position is the first of the next, so threads would meet there.
    parts = [[p, p[1 << 15 :]], [g, g[1 << 15 :]], [m, other_m[1 << 15 :]], [v, other_v[1 << 15 :]]]
    step(*parts, step=1, lr=1, eps=0, weight_decay=0.5)
    assert_close(p, np.repeat([-1, -1.5], 1 << 15), "float32")


def test_gpu_tensors_are_refused(step, cuda_device):
    operands = Operands(cuda_device, FLOAT32, [5])
    with pytest.raises(ValueError, match="'p' must be on the CPU"):
        step(**operands.tensors, step=1)


@pytest.mark.slow
def test_more_than_two_billion_elements(step):
    # Pages of the gradient that are never written take no memory.
    p, g, m, v = (np.zeros(2**31 + 8, "f2") for _ in range(4))
    g[-9:] = 1
    step(p, g, m, v, step=1, lr=0.5, beta2=0.5)
    np.testing.assert_array_equal(p[-10:], [0] + [-0.5] * 9)
