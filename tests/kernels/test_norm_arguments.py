"""layer_norm and rms_norm refuse a wrong call before they write anything."""

import numpy as np
import pytest
from support.devices import Cpu
from support.norms import NORMS, Case

# The argument, how to make a wrong one, and the error.
WRONG_FORWARD = [
    ("x", lambda d: d.zeros((4, 8), "int32"), TypeError, "x must be float16, bfloat16"),
    ("x", lambda d: d.zeros((4, 8), strides=(16, 1)), ValueError, "x must be contiguous"),
    ("y", lambda d: d.empty((4, 7)), ValueError, "dimension 1 of y must be 8 to match x, not 7"),
    ("y", lambda d: d.empty((32,)), ValueError, "y must have 2 dimensions"),
    ("weight", lambda d: d.zeros((9,)), ValueError, "dimension 0 of weight must be 8"),
    ("weight", lambda d: d.zeros((8,), strides=(2,)), ValueError, "weight must be contiguous"),
    ("rstd", lambda d: d.empty((3,)), ValueError, "each of the 4 rows of x, not 3"),
    ("rstd", lambda d: d.empty((4,), "float16"), TypeError, "rstd must be float32 or float64"),
    ("dims", lambda d: 0, ValueError, "dims must be from 1 to the 2 dimensions"),
    ("dims", lambda d: 3, ValueError, "dims must be from 1 to the 2 dimensions"),
    ("eps", lambda d: -1.0, ValueError, "eps must be zero or more"),
    ("eps", lambda d: float("nan"), ValueError, "eps must be zero or more"),
]
WRONG_BACKWARD = [
    ("saved", lambda d: d.zeros((5, 8)), ValueError, "dimension 0 of saved must be 4"),
    ("dx", lambda d: d.empty((4, 8), strides=(1, 4)), ValueError, "dx must be contiguous"),
    ("dweight", lambda d: d.empty((4,)), ValueError, "dimension 0 of dweight must be 8"),
    ("dweight", lambda d: d.empty((8,), "int64"), TypeError, "dweight must be float16"),
]


def assert_untouched(case):
    for name in {"y", "mean", "rstd", "dx", "dweight", "dbias"} & set(case.tensors):
        assert np.isnan(case.read(name)).all(), name


@pytest.mark.parametrize("norm", NORMS)
def test_wrong_arguments(device, norm):
    case = Case(device, norm, 4, 8)
    for call, table in [(case.forward, WRONG_FORWARD), (case.backward, WRONG_BACKWARD)]:
        for name, make, error, message in table:
            with pytest.raises(error, match=message):
                call(**{name: make(device)})
    assert_untouched(case)


@pytest.mark.parametrize("norm", NORMS)
def test_overlapping_outputs(device, norm):
    case = Case(device, norm, 4, 8)
    with pytest.raises(ValueError, match="y overlaps x"):
        case.forward(y=case.tensors["x"])
    with pytest.raises(ValueError, match="dx overlaps dy"):
        case.backward(dx=case.tensors["dy"])
    assert_untouched(case)
    assert (case.read("x") == case.values["x"]).all()


def test_backward_from_the_input_needs_the_mean(device):
    case = Case(device, "layer_norm", 4, 8)
    with pytest.raises(ValueError, match="mean is needed"):
        case.backward(mean=None)
    assert_untouched(case)


@pytest.mark.parametrize("norm", NORMS)
def test_a_weight_left_on_the_cpu(cuda_device, norm):
    case = Case(cuda_device, norm, 4, 8)
    with pytest.raises(ValueError, match="weight"):
        case.forward(weight=Cpu().zeros((8,)))
    assert_untouched(case)
