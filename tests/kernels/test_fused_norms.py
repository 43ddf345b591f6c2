"""The norms with a residual, a weight offset and parameters for each sample, on every device."""

import itertools

import numpy as np
import pytest
from support.devices import Cpu
from support.norms import NORMS, Case, FusedCase

DTYPES = ("float16", "bfloat16", "float32", "float64")


@pytest.fixture(params=NORMS)
def norm(request):
    return request.param


@pytest.mark.parametrize("dtype", DTYPES)
def test_widths_with_everything(device, norm, dtype):
    sampled = dtype == ("bfloat16" if norm == "layer_norm" else "float32")
    widths = [1, 8, 33, 264, 1152, 8192, 8200, 16384, 16392]
    for width in [7, 776] if device.name == "simulator" and not sampled else widths:
        rows = 2 if width > 1000 else 13
        FusedCase(device, norm, 3, rows, width, dtype, residual=dtype, offset=1.0).check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_beside_16_bits(device, norm, dtype):
    # Each pair of dtypes has a kernel of its own for aligned rows.
    aligned = itertools.product(*[[dtype, "float32"]] * 3, [264])
    unaligned = [(dtype, "float32", dtype, 37), ("float32", dtype, "float32", 37)]
    for residual, parameters, y, width in [*aligned, *unaligned]:
        dtypes = dict(residual=residual, parameters=parameters, y=y)
        FusedCase(device, norm, 2, 5, width, dtype, **dtypes).check()


def test_each_extra_alone(device, norm):
    for dtype, width in itertools.product(["bfloat16", "float32"], [136, 45]):
        FusedCase(device, norm, 0, 9, width, dtype, residual=dtype, bias=False).check()
        FusedCase(device, norm, 0, 9, width, dtype, offset=1.0, bias=False).check()
        FusedCase(device, norm, 0, 9, width, dtype).check()
        FusedCase(device, norm, 9, 1, width, dtype).check()


def test_many_wide_rows_without_a_bias(device, norm):
    FusedCase(device, norm, 2, 40, 1016, "bfloat16", residual="bfloat16", bias=False).check()


def test_many_rows_and_many_samples(device, norm):
    for samples, rows in [(2, 700), (70, 3)]:
        for width in (40, 9):
            FusedCase(device, norm, samples, rows, width, "bfloat16", residual="bfloat16").check()


def test_samples_with_no_rows_have_zero_gradients(device, norm):
    case = FusedCase(device, norm, 2, 0, 8, "float32")
    case.backward()
    assert not device.read(case.tensors["dweight"]).any()


@pytest.mark.extended
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_outputs_that_bypass_the_cpus_cache(norm, dtype):
    rows = 1024 if dtype == "float32" else 2048
    case = Case(Cpu(), norm, rows, 4096, dtype)
    case.forward()
    case.backward()
    last = Case(Cpu(), norm, 1, 4096, dtype)
    last.values = {name: it[-1:] if np.ndim(it) == 2 else it for name, it in case.values.items()}
    last.read = lambda name: case.read(name)[-1:]
    last.verify("y dx")
    assert not np.isnan(case.read("y")).any()


def test_wrong_arguments(device, norm):
    case = Case(device, norm, 4, 8)
    for options, message in [
        ({"samples": 3}, "divide the 4 rows"),
        ({"samples": 2}, "weight must have 2 dimensions"),
        ({"residual": device.zeros((4, 8))}, "needs the output sum"),
        ({"sum": case.tensors["x"]}, "sum overlaps x"),
        ({"weight": None, "weight_offset": 1.0}, "there is none"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.forward(**options)
    with pytest.raises(ValueError, match="from_output takes none"):
        case.backward(from_output=True, weight_offset=1.0)
    assert np.isnan(case.read("y")).all()
