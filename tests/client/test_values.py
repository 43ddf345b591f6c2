"""Structs, 16-bit floats and complex numbers as arguments, and kernels that share a name."""

import ctypes

import numpy as np
import opkiln
import pytest
import torch

HOST = """
    #include <opkiln/op.h>
    struct Affine { char flag; double scale; int shift; };
    extern "C" double apply(double x, Affine by) { return by.flag ? x * by.scale + by.shift : x; }
    extern "C" int half_bits(opkiln::half x) { return x.bits; }
    extern "C" int bfloat_bits(opkiln::bfloat16 x) { return x.bits; }
    extern "C" double widen(double x) { return x; }
"""
KERNELS = """
    #include <opkiln/op.h>
    struct Affine { char flag; double scale; int shift; };
    struct Point { float x, y, z; };
    __global__ void apply(double* x, Affine by) { *x = by.flag ? *x * by.scale + by.shift : *x; }
    __global__ void store(opkiln::half* x, opkiln::half value) { *x = value; }
    __global__ void pair(float* x, float2 value) { x[0] = value.x, x[1] = value.y; }
    __global__ void flatten(Point* points) { points[threadIdx.x].z = 0; }
    __global__ void mark(float* x) { *x = 1; }
    __global__ void mark(long* x) { *x = 2; }
    __global__ void vague(float* x, int) {}
    __global__ void vague(float* x, float) {}
"""
RECORD = np.dtype([("flag", "i1"), ("scale", "f8"), ("shift", "i4")], align=True)


class Affine(ctypes.Structure):
    _fields_ = (("flag", ctypes.c_byte), ("scale", ctypes.c_double), ("shift", ctypes.c_int))


AFFINES = [
    Affine(1, 2.5, -3),
    bytes(Affine(1, 2.5, -3)),
    np.array((1, 2.5, -3), RECORD),
    np.array([(1, 2.5, -3)], RECORD)[0],
]


@pytest.fixture(scope="module")
def host():
    return opkiln.load_op("values.cpp", source=HOST)


@pytest.fixture
def kernels(cuda_device, tmp_path):
    (tmp_path / "values.cu").write_text(KERNELS)
    return opkiln.load_op(tmp_path / "values.cu")


@pytest.mark.parametrize("affine", AFFINES, ids=["ctypes", "bytes", "array", "record"])
def test_a_struct_by_value(host, kernels, cuda_device, affine):
    x = cuda_device.tensor([4], "float64")
    kernels.apply[1, 1](x, affine)
    assert host.apply(4, affine) == cuda_device.read(x) == 7


def test_a_struct_of_another_size_is_refused(host):
    packed = np.array((1, 2.5, -3), "i1,f8,i4")
    with pytest.raises(ValueError, match="'by' must have the 24 bytes of Affine, not 13"):
        host.apply(4, packed)
    with pytest.raises(TypeError, match="'by' must be a ctypes structure"):
        host.apply(4, 1.0)
    with pytest.raises(TypeError, match="'x' must be a number, not a struct"):
        host.apply(AFFINES[0], AFFINES[0])


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.float16), ("bfloat", torch.bfloat16)])
def test_every_16_bit_float_and_every_tie_between_two(host, name, dtype):
    bits_of = host[f"{name}_bits"]
    values = torch.arange(0x8000, dtype=torch.int16).view(dtype)
    finite = values[values.isfinite()].double().tolist()
    for bits, (value, above) in enumerate(zip(finite, finite[1:])):
        tie = (value + above) / 2
        assert (bits_of(value), bits_of(-value)) == (bits, bits | 0x8000)
        assert bits_of(tie) == bits + bits % 2
        assert bits_of(np.nextafter(tie, 0)) == bits == bits_of(np.nextafter(tie, np.inf)) - 1
    for bits in range(0, len(finite), 37):
        assert host.widen(-values[bits]) == -finite[bits]
    assert values[bits_of(float("inf"))].isinf() and values[bits_of(float("nan"))].isnan()
    with pytest.raises(ValueError, match="out of range"):
        bits_of(1.01 * finite[-1])


def test_half_vector_and_complex_values(kernels, cuda_device):
    half, floats = cuda_device.empty(1, "float16"), cuda_device.empty(2)
    for value in (0.1, np.float16(0.1)):
        kernels.store[1, 1](half, value)
        assert cuda_device.read(half) == np.float16(0.1)
    for value in (3 + 4j, np.complex64(3 + 4j), np.float32([3, 4])):
        kernels.pair[1, 1](floats, value)
        assert cuda_device.read(floats).tolist() == [3, 4]
    with pytest.raises(TypeError, match="'value' must have dtype float32"):
        kernels.pair[1, 1](floats, np.int32([3, 4]))


def test_a_pointer_to_structs_takes_whole_ones(kernels, cuda_device):
    points = cuda_device.tensor(np.ones((2, 3)))
    kernels.flatten[1, 2](points)
    assert cuda_device.read(points).tolist() == [[1, 1, 0]] * 2
    with pytest.raises(ValueError, match="whole items of 12 bytes"):
        kernels.flatten[1, 1](cuda_device.zeros(4))


def test_the_arguments_choose_among_overloads(kernels, cuda_device):
    floats, integers = cuda_device.zeros(1), cuda_device.zeros(1, "int64")
    kernels.mark[0, 1](floats)
    kernels.mark[0, 1](integers)
    kernels.vague[0, 1](floats, 0.5)
    with pytest.raises(TypeError, match="none takes these arguments"):
        kernels.mark[1, 1](cuda_device.zeros(1, "int32"))
    with pytest.raises(TypeError, match="fit several"):
        kernels.vague[1, 1](floats, 1)
    kernels.mark[1, 1](floats)
    kernels.mark[1, 1](integers)
    assert [cuda_device.read(each) for each in (floats, integers)] == [1, 2]
