"""Checked calls with NumPy arrays. test_old_python.py runs this file too, with no conftest.py."""

import copy
import inspect
import math
import pydoc
import re
import threading
import time
from pathlib import Path

import numpy as np
import opkiln
import pytest

PROBE = Path(__file__).parent / "ops" / "probe.cpp"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op(PROBE)


def ones(count=4):
    return np.ones(count, np.float32)


def described(op, x):
    out = np.zeros(16, np.int64)
    op.describe(x, out)
    address, code, bits, ndim, *axes = out.tolist()
    return address, (code, bits), tuple(axes[0 : 2 * ndim : 2]), tuple(axes[1 : 2 * ndim : 2])


def test_positions_keywords_and_defaults(op):
    x = ones()
    assert op.scale(x, 4, 3.0) is None
    op.scale(x, 3)
    op.scale(a=5, n=2, x=x)
    assert x.tolist() == [30, 30, 6, 3]


def test_parameters_named_like_python_keywords(op):
    assert op.digits(0, in_=4) == 43
    assert op.digits(0, **{"in": 4, "lambda": 5}) == 45


def test_none_is_null(op):
    assert op.first(None) == -1
    assert op.first(np.array([2.5])) == 2.5


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ranges(op, dtype):
    echo, limits = op[f"echo_{dtype}"], np.iinfo(dtype)
    for value in (limits.min, 0, 1, limits.max):
        assert echo(value) == value
        assert echo(np.dtype(dtype).type(value)) == value
    for value in (limits.min - 1, limits.max + 1, 10**30, -(10**400)):
        with pytest.raises(ValueError, match=f"'value' is out of range .*{dtype}"):
            echo(value)


def test_floats_and_bools(op):
    assert op.echo_double(0.1) == 0.1
    assert op.echo_float(0.1) == float(np.float32(0.1))
    assert op.echo_double(np.float32(0.5)) == op.echo_float(np.float64(0.5)) == 0.5
    assert op.echo_double(10**30) == 1e30
    assert op.echo_float(-math.inf) == -math.inf
    assert math.isnan(op.echo_float(math.nan))
    assert op.echo_bool(True) is op.echo_bool(np.bool_(True)) is op.echo_bool(1) is True
    assert op.echo_bool(False) is False
    for echo, value in ((op.echo_float, 1e39), (op.echo_double, 10**400), (op.echo_bool, 2)):
        with pytest.raises(ValueError, match="'value' is out of range"):
            echo(value)


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned():
    return np.zeros(17, np.uint8)[1:].view(np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, x: f(x), TypeError, "scale() argument 'n' is missing"),
        (lambda f, x: f(x, 4, 2.0, 1), TypeError, "at most 3 arguments, but got 4"),
        (lambda f, x: f(x, 4, n=4), TypeError, "'n' is given twice"),
        (lambda f, x: f(x, 4, b=2), TypeError, "no argument 'b'; it takes 'x', 'n', 'a'"),
        (lambda f, x: f(x, 4.0), TypeError, "'n' must be an integer, not a float"),
        (lambda f, x: f(x, np.float32(4)), TypeError, "'n' must be an integer, not a float"),
        (lambda f, x: f(x, None), TypeError, "'n' must be an integer, not None"),
        (lambda f, x: f(x, 4, "2"), TypeError, "'a' cannot be of type str"),
        (lambda f, x: f(x, 4, x), TypeError, "'a' must be a number, not a 1-dimensional float32"),
        (lambda f, x: f([1.0], 1), TypeError, "'x' must be a tensor or an array, not a list"),
        (lambda f, x: f(x.ctypes.data, 4), TypeError, "'x' must be a tensor or an array"),
        (lambda f, x: f(x.view(np.int32), 4), TypeError, "'x' must have dtype float32"),
        (lambda f, x: f(x.view(">f4"), 4), TypeError, "'x' has dtype >f4"),
        (lambda f, x: f(x.astype(object), 4), TypeError, "'x' has dtype object"),
        (lambda f, x: f(x[::2], 2), ValueError, "'x' must be contiguous"),
        (lambda f, x: f(x[::-1], 4), ValueError, "'x' must be contiguous"),
        (lambda f, x: f(x.reshape(2, 2).T, 4), ValueError, "'x' must be contiguous"),
        (lambda f, x: f(read_only(x[:]), 4), ValueError, "'x' is read-only"),
        (lambda f, x: f(x[0], 1), ValueError, "'x' is read-only"),
        (lambda f, x: f(misaligned(), 4), ValueError, "'x' is not aligned to 4 bytes"),
        (lambda f, x: f[1, 1](x, 4), TypeError, "scale is a host function"),
    ],
)
def test_a_wrong_call_names_the_argument_and_changes_nothing(op, call, error, message):
    x = ones()
    with pytest.raises(error, match=re.escape(message)):
        call(op.scale, x)
    assert x.tolist() == [1, 1, 1, 1]


def test_const_and_void_pointers(op):
    assert op.first(read_only(np.array([7.0]))) == 7
    assert op.half_bits(np.ones(1, np.float16)) == 0x3C00
    for x in (np.zeros(3, np.int16), np.zeros((2, 2), np.complex64), np.zeros((), bool)):
        assert op.address(x) == x.ctypes.data


def test_descriptors_take_any_layout(op):
    x = np.zeros((4, 6), np.int16)
    assert described(op, x) == (x.ctypes.data, (0, 16), (4, 6), (6, 1))
    assert described(op, x[1:, ::-2].T) == (x.ctypes.data + 22, (0, 16), (3, 3), (-2, 6))
    assert described(op, np.zeros((), np.complex128))[1:] == ((5, 128), (), ())
    assert described(op, np.zeros((0, 3), bool))[1:3] == ((6, 8), (0, 3))
    with pytest.raises(TypeError, match="'x' must be a tensor or an array, not None"):
        described(op, None)
    with pytest.raises(TypeError, match="'x' has strides that are not whole elements"):
        described(op, np.zeros(3, "f4,i1")["f0"])


def test_lists(op):
    assert op.count([ones(2), None, ones(3)]) == 105
    assert op.count((), written=(ones(), ones())) == 2000
    assert op.count(ones(7), ones()) == 1007
    assert op.count([ones(1)] * 5000) == 5000
    with pytest.raises(ValueError, match=r"'written'\[1\] is read-only"):
        op.count([], [ones(), read_only(ones())])
    endless = []
    endless.append(endless)
    with pytest.raises(TypeError, match=r"'read'\[0\] must be a tensor or an array, not a list"):
        op.count(endless)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class UnversionedProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("producer", [Producer, UnversionedProducer])
def test_dlpack_producers(op, producer):
    owner = bytearray(ones().tobytes())
    op.scale(producer(np.frombuffer(owner, np.float32)), 4)
    assert np.frombuffer(owner, np.float32).tolist() == [2, 2, 2, 2]
    owner.clear()  # Fails if the export was not released.
    with pytest.raises((TypeError, ValueError), match=r"'x' .*read-?only"):
        op.scale(producer(read_only(ones())), 4)


@pytest.mark.parametrize(("failure", "error"), [(1, TypeError), (2, ValueError), (3, opkiln.Error)])
def test_an_op_fails_with_its_own_words(op, failure, error):
    with pytest.raises(error, match=rf"^refuse\(\): {failure} is wrong"):
        op.refuse(failure)


def test_cpu_workspace(op):
    for size in (0, 1, 1 << 20):
        address = op.workspace(size)
        assert address != 0
        assert address % 256 == 0
    with pytest.raises(opkiln.Error, match="out of memory"):
        op.workspace(2**64 - 1)


def test_a_launch_needs_a_gpu_argument(op):
    with pytest.raises(ValueError, match="no argument is on a GPU"):
        op.launch_without_gpu()


def test_other_threads_run_during_a_call_and_cannot_free_its_tensors(op):
    flags, tensors = np.zeros(2, np.int32), [ones(1 << 24)]

    def answer():
        while not flags[0]:
            time.sleep(0.001)
        tensors.clear()
        flags[1] = 1

    thread = threading.Thread(target=answer)
    thread.start()
    assert op.handshake(flags, tensors) == 1
    thread.join()


def test_signatures(op):
    parameters = inspect.signature(op.scale).parameters
    assert list(parameters) == ["x", "n", "a"]
    assert parameters["a"].default == 2.0
    assert list(inspect.signature(op.digits).parameters) == ["arg1", "in_", "lambda_"]
    assert str(inspect.signature(op.threads)) == "() -> int"


def test_help(op):
    for subject in (op, op.scale):
        text = pydoc.render_doc(subject, renderer=pydoc.plaintext)
        assert re.search(r"scale\(x: float \*, n: long, a: float = 2.0\)", text)
        assert "Multiplies the first n elements by a." in text
        assert "_hidden" not in text


def test_names(op):
    assert (op.name(), op._hidden()) == (1, 2)
    assert {"scale", "name"} <= set(dir(op))
    assert not [name for name in dir(op) if name.startswith("_")]
    assert copy.deepcopy([op, op.scale]) == [op, op["scale"]]
    with pytest.raises(AttributeError, match=r"no function 'scael'; it has .*scale"):
        _ = op.scael
    with pytest.raises(KeyError, match="no kernel template 'scale'"):
        op["scale<float>"]
