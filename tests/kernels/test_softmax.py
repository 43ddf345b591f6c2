"""The softmax op, on every device."""

import itertools

import numpy as np
import opkiln
import pytest
from support.devices import Cpu
from support.softmax import Case

DTYPES = ("float16", "bfloat16", "float32", "float64")
# Either side of each change of kernel, block shape or vector tail.
WIDTHS = [1, 2, 7, 8, 17, 128, 256, 264, 1001, 2056, 8191, 8193, 16392, 32768, 32776, 70_001]


@pytest.mark.parametrize("dtype", DTYPES)
def test_widths(device, dtype):
    for width in [7, 64, 776] if device.name == "simulator" and dtype != "bfloat16" else WIDTHS:
        shape = (2, 3, width) if width > 1000 else (3, 13, width)
        Case(device, shape, dtype).check()
        Case(device, shape, dtype, mask=(shape[0], 1, width), causal=True).check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(2, 40, 40), (1, 300, 264), (3, 1, 33), (1, 9, 5)])
def test_causal(device, dtype, shape):
    Case(device, shape, dtype, causal=True).check()


def test_every_way_to_broadcast_a_mask(device):
    for width, sizes in itertools.product([24, 19], itertools.product([1, 2], [1, 3], [1, 5])):
        Case(device, (2, 3, 5, width), "bfloat16", mask=(*sizes, width)).check()
    Case(device, (2, 3, 5, 24), "float32", mask=(24,)).check()
    for layout in ({"offset": 1}, {"strides": (200, 25, 1)}):
        Case(device, (2, 5, 24), "bfloat16", mask=(2, 5, 24), mask_layout=layout).check()


@pytest.mark.parametrize("scale", [-0.7, 0.0, 1e-40, 30.0])
def test_scales(device, scale):
    for dtype in ("float32", "float64"):
        Case(device, (3, 7, 40), dtype, scale=scale, mask=(7, 40)).check()


@pytest.mark.parametrize("width", [40, 37, 20_000])
def test_huge_scores_and_rows_that_see_nothing(device, width):
    x = np.random.default_rng(0).normal(0, 1, (4, width))
    x[0] = x[0] * 1e30
    x[1] = x[1] + 1e6
    x[2, 3:] = x[3] = -np.inf
    Case(device, x.shape, "float32", x=x).check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_nan_spoils_its_row_unless_it_is_hidden(device, dtype):
    x = np.zeros((3, 40))
    x[0, 39], x[1, 5], x[2, 7] = np.nan, np.nan, np.inf
    case = Case(device, x.shape, dtype, x=x, causal=True)
    case.forward()
    assert np.isnan(device.read(case.y)).all(1).tolist() == [False, True, True]
    assert not np.isnan(device.read(case.y)[0]).any()


def test_a_misaligned_input_and_empty_ones(device):
    Case(device, (5, 64), "bfloat16", offset=1).check()
    for shape in [(0, 8), (3, 0), (2, 0, 8)]:
        Case(device, shape, "float32", mask=shape, causal=True).forward()


@pytest.mark.extended
def test_an_output_that_bypasses_the_cpus_cache():
    for dtype in ("float16", "bfloat16", "float32"):
        Case(Cpu(), (2, 1025, 4096), dtype, mask=(1025, 4096)).check(rows=slice(-3, None))


def test_wrong_arguments_write_nothing(device):
    case = Case(device, (2, 3, 2, 3, 8), "float32")
    forward = opkiln.load_op("softmax").forward
    for options, error, message in [
        ({"y": device.empty((2, 3, 2, 3, 8), "float16")}, TypeError, "one dtype"),
        ({"y": case.x}, ValueError, "y overlaps x"),
        ({"scale": float("nan")}, ValueError, "scale must be a number"),
        ({"mask": device.zeros((8,))}, TypeError, "mask must be bool or uint8"),
        ({"mask": device.zeros((7,), "uint8")}, ValueError, "end in its 8 columns"),
        ({"mask": device.zeros((2, 8), "uint8")}, ValueError, "dimension 0 of mask must be 1 or 3"),
        ({"mask": device.zeros((2, 1, 2, 1, 8), "uint8")}, ValueError, "pass a contiguous copy"),
    ]:
        with pytest.raises(error, match=message):
            forward(**{"x": case.x, "y": case.y, **options})
    with pytest.raises(ValueError, match="causal needs"):
        forward(device.zeros((8,)), device.empty((8,)), causal=True)
    assert np.isnan(device.read(case.y)).all()
