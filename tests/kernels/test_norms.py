"""The results of layer_norm and rms_norm, on every device."""

import itertools

import numpy as np
import opkiln
import pytest
from support.norms import NORMS, Case
from support.pairwise import pairwise

DTYPES = ("float16", "bfloat16", "float32", "float64")

# Either side of each change of kernel, block shape or vector tail.
WIDTHS = [1, 2, 7, 8, 17, 33, 128, 264, 768, 1001, 2056, 4096, 4097]
WIDTHS += [8200, 16384, 16392, 32768, 32776]


@pytest.fixture(params=NORMS)
def norm(request):
    return request.param


@pytest.mark.parametrize("dtype", DTYPES)
def test_widths(device, norm, dtype):
    # Each kernel takes a second to build, so the simulator runs the wide ones for one dtype.
    sampled = dtype == ("bfloat16" if norm == "layer_norm" else "float32")
    for width in [7, 776] if device.name == "simulator" and not sampled else WIDTHS:
        Case(device, norm, 5 if width > 1000 else 37, width, dtype).check()


@pytest.mark.parametrize("width", [65536, 100_003])
def test_very_wide_rows(device, norm, width):
    Case(device, norm, 2, width, "float32", weight="bfloat16").check()


def test_many_rows_for_each_block_and_thread(device, norm):
    dtype = "bfloat16" if norm == "layer_norm" else "float32"
    for rows, width in [(1500, 8), (700, 100), (11, 8200), (1, 768)]:
        Case(device, norm, rows * (200 if device.name == "gpu" else 1), width, dtype).check()
    Case(device, norm, 700, 40, dtype, y="float16").check()


@pytest.mark.parametrize(("rows", "affine"), [(65_535, None), (65_536, "float32"), (65_536, None)])
def test_more_rows_than_a_grid_is_high(device, norm, rows, affine):
    Case(device, norm, rows, 4 if device.name == "simulator" else 8, weight=affine).check()


def test_mixed_dtypes(device, norm):
    with_own_kernel = [(it, it, weight, 72) for it in DTYPES[:3] for weight in (it, "float32")]
    for dtype, y, weight, width in pairwise(DTYPES, DTYPES, DTYPES, [72, 301]) + with_own_kernel:
        Case(device, norm, 3, width, dtype, y=y, weight=weight).check()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("wide_parameters", [False, True])
def test_a_float32_output_of_16_bit_rows(device, norm, dtype, wide_parameters):
    weight = "float32" if wide_parameters else dtype
    for width in (64, 264, 768, 4104, 16384, 32768):
        Case(
            device, norm, 3 if width > 1000 else 21, width, dtype, y="float32", weight=weight
        ).check()


def test_bias_of_its_own_dtype(device):
    Case(device, "layer_norm", 9, 64, "bfloat16", weight="float32", bias="float16").check()


@pytest.mark.parametrize("from_output", [False, True])
@pytest.mark.parametrize(("weight", "bias"), [(None, None), ("float32", None), (None, "float32")])
def test_absent_parameters(device, norm, weight, bias, from_output):
    for y in ("float32", "float16"):
        Case(device, norm, 9, 520, y=y, weight=weight, bias=bias).check(from_output)


@pytest.mark.parametrize("name", ["x", "y", "dy", "dx", "weight", "bias", "dweight", "rstd"])
def test_a_misaligned_tensor(device, norm, name):
    for y in ("float32", "float16"):
        Case(device, norm, 5, 256, y=y, offsets=[name]).check(from_output=name == "bias")


def test_backward_from_the_output(device, norm):
    dtypes = DTYPES if device.name != "simulator" else ["bfloat16", "float64"]
    for dtype, width in itertools.product(dtypes, [5, 768, 8200, 20_000]):
        case = Case(device, norm, 6, width, dtype)
        case.forward()
        case.backward(from_output=True, **({"mean": None} if norm == "layer_norm" else {}))
        case.verify(from_output=True)


@pytest.mark.parametrize("y", ["float32", "float16"])
def test_a_gpu_chooses_between_output_and_input(cuda_device, norm, y):
    for from_output in (True, False):
        cases = [Case(cuda_device, norm, 6, 520, y=y) for _ in range(2)]
        for case in cases:
            case.values["weight"][-1] *= from_output
            case.tensors["weight"] = cuda_device.tensor(case.values["weight"], "float32")
        told, choosing = cases
        told.check(from_output)
        choosing.forward()
        choosing.backward(True, _is_checked=True, _input=choosing.tensors["x"])
        for name in ("dx", "dweight"):
            np.testing.assert_array_equal(choosing.read(name), told.read(name))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column", [2, 16390])
def test_a_zero_weight_is_refused_from_the_output(device, norm, dtype, column):
    case = Case(device, norm, 1, 16392, weight=dtype)
    case.values["weight"][[1, column]] = 2.0**-24, -0.0
    case.tensors["weight"] = device.tensor(case.values["weight"], dtype)
    with pytest.raises(ValueError, match=f"weight {column} is zero"):
        case.backward(from_output=True)
    assert np.isnan(case.read("dx")).all()


@pytest.mark.parametrize(
    ("dtype", "y", "mean"),
    [("float32", "float32", 1e6), ("float32", "float64", -3e4), ("float64", "float64", 1e12)],
)
def test_a_mean_that_dwarfs_the_variance(device, dtype, y, mean):
    for width in (100, 1001, 4096, 40_000):
        x = np.random.default_rng(0).normal(mean, 1, (3, width))
        case = Case(device, "layer_norm", 3, width, dtype, y=y, x=x)
        case.forward()
        case.backward()
        if dtype == "float32":
            case.verify()
        else:
            centred = case.values["x"] - mean  # Exact, and within the reference's own precision.
            case.values["x"] = centred
            case.verify("y rstd dx dweight")


def test_an_outlier_and_constant_rows(device, norm):
    x = np.random.default_rng(0).normal(0, 1, (4, 1000))
    x[0, 0], x[1], x[2] = 1e5, 0, 1234.5
    Case(device, norm, 4, 1000, x=x).check()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row(device, norm, value):
    x = np.random.default_rng(0).normal(0, 1, (5, 24))
    x[2, 3] = value
    case = Case(device, norm, 5, 24, "bfloat16", x=x)
    case.forward()
    case.backward()
    for name in ("y", "dx"):
        assert np.isfinite(case.read(name)).all(-1).tolist() == [True, True, False, True, True]
    assert np.isnan(case.read("dweight")[3])


def test_outputs_that_are_not_wanted(device, norm):
    centered = norm == "layer_norm"
    for y in ("float32", "float16"):
        case = Case(device, norm, 9, 256, y=y)
        case.forward(rstd=None, **({"mean": None} if centered else {}))
        case.verify("y")
        case.forward()
        case.backward(dweight=None, **({"dbias": None} if centered else {}))
        case.verify("dx")
        case.backward(dweight=None)
        case.verify("dx dbias")
        assert np.isnan(case.read("dweight")).all()


def test_no_rows_give_zero_gradients(device, norm):
    case = Case(device, norm, 0, 40)
    case.forward()
    case.backward()
    assert (case.read("dweight") == 0).all()
    case.verify("dbias")


def test_rows_of_several_dimensions(device, norm):
    case = Case(device, norm, 6, 20)
    case.forward()
    x = device.tensor(case.values["x"].reshape(2, 3, 4, 5))
    y = device.empty((2, 3, 4, 5))
    names = [name for name in ("weight", "bias") if name in case.tensors]
    parameters = [device.tensor(case.values[name].reshape(4, 5)) for name in names]
    opkiln.load_op(norm).forward(x, y, *parameters, dims=2)
    assert (device.read(y).reshape(6, 20) == case.read("y")).all()


def test_gradients_are_the_same_every_time(device, norm):
    for y in ("float32", "float16"):
        case = Case(device, norm, 20_000 if device.name == "gpu" else 300, 264, y=y)
        case.forward()
        results = set()
        for _ in range(3):
            case.backward()
            results.add(case.read("dweight").tobytes())
        assert len(results) == 1
