"""Calls of the user's own ops under torch.compile, with no registration."""

import ctypes

import numpy as np
import opkiln
import pytest
import torch
from support.numerics import assert_close

SOURCE = """
    #include <opkiln/op.h>
    using namespace opkiln;
    struct Pair { float a, b; };
    extern "C" void cube(const float* x, float* y, long n, float a = 1) {
      for (long i = 0; i < n; ++i) y[i] = a * x[i] * x[i] * x[i];
    }
    extern "C" void cube_slope(const float* x, const float* dy, float* dx, long n) {
      for (long i = 0; i < n; ++i) dx[i] = 3 * x[i] * x[i] * dy[i];
    }
    extern "C" void number(TensorList& all, const Tensor* absent) {
      static float next;
      for (const Tensor& each : all) *static_cast<float*>(each.data) = ++next;
    }
    extern "C" long stride(const Tensor& x) { return x.strides[0]; }
    extern "C" unsigned long large() { return ~0UL; }
    extern "C" void add(float* x, Pair pair) { *x += pair.a + pair.b; }
"""
KERNELS = """
    template <class T> __global__ void cube(const T* x, T* y, long n) {
      const long i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = x[i] * x[i] * x[i];
    }
    __global__ void idle(float* x = nullptr) {}
"""


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture(autouse=True)
def fresh_op():
    """A global, as in a user's module, none of whose functions has been looked up."""
    global op
    op = opkiln.load_op("traced.cpp", source=SOURCE)


def cubed(x):
    return x.detach().cpu().double().numpy() ** 3


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = torch.empty_like(x)
        op.cube(x, y, x.numel())
        context.save_for_backward(x)
        return y

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        dx = torch.empty_like(x)
        op.cube_slope(x, dy.contiguous(), dx, n=x.numel())
        return dx


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_through_an_autograd_function_at_several_sizes(backend):
    compiled = torch.compile(
        lambda x: Cube.apply(x) + 1, fullgraph=True, backend=backend, dynamic=True
    )
    for size in (5, 9):
        x = torch.rand(size, requires_grad=True)
        y, twice = compiled(x), compiled(x)
        ((y + twice) / 2).sum().backward()
        assert_close(y.detach().numpy(), cubed(x) + 1, "float32")
        assert_close(x.grad.numpy(), 3 * x.detach().double().numpy() ** 2, "float32")


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def test_inputs_and_views_are_written_in_place():
    def work(x, y):
        op["cube"](x, y[1], 3, a=2.0)
        op.cube(x, x, 3)
        return x + y[1]

    x, y = torch.tensor([1.0, 2, 3]), torch.zeros(2, 3)
    assert compiled(work)(x, y).tolist() == [3, 24, 81]
    assert (x.tolist(), y.tolist()) == ([1, 8, 27], [[0, 0, 0], [2, 16, 54]])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_calls_with_hidden_state_keep_their_number_and_order(backend):
    def work():
        a, b, c, unused = (torch.zeros(1) for _ in range(4))
        op.number([a, b], None)
        op.number(unused, None)
        op.number(c, None)
        return torch.cat([c, b, a]) - a

    assert compiled(work, backend=backend)().tolist() == [3, 1, 0]


def test_results_and_strides():
    assert compiled(lambda x: x.sum() + op.stride(x.t()) + op.stride(x))(torch.zeros(2, 7)) == 8
    assert compiled(lambda: op.large())() == 2**64 - 1


def test_two_loads_of_one_name_are_told_apart():
    def work(op, x):
        op.put(x)
        return x

    work = compiled(work)
    for value in (1, 2):
        op = opkiln.load_op("put.cpp", source=f'extern "C" void put(float* x) {{ *x = {value}; }}')
        assert work(op, torch.zeros(1)) == value


def test_what_cannot_be_traced_runs_between_graphs():
    pair, array = (ctypes.c_float * 2)(1, 2), np.zeros(1, np.float32)

    def work(x):
        op.add(x, pair)
        op.add(array, pair)
        return x * 2

    assert compiled(work, fullgraph=False)(torch.zeros(1)) == 6
    assert array == 3
    torch._dynamo.reset()
    with pytest.raises(Exception, match="more_than_tensors_and_numbers"):
        compiled(work)(torch.zeros(1))


def test_launches_keep_their_grid_options_and_template(driver, tmp_path):
    (tmp_path / "k.cu").write_text(KERNELS)
    op = opkiln.load_op(tmp_path / "k.cu")
    prepared = op.idle[7, 1]

    def work(x):
        op["cube<float>"][(x.shape[0] + 1, 2), 32](None, None, 0)
        op.idle.options(cluster=2)[4, 1, 16]()
        prepared()
        return x + 1

    work = compiled(work, dynamic=True)
    with driver.recording() as calls:
        work(torch.zeros(2))
        work(torch.zeros(4))
    launches = [(call["grid"][0], call["cluster"]) for call in calls if "kernel" in call]
    assert launches == [
        launch for first in (3, 5) for launch in [(first, None), (4, [2, 1, 1]), (7, None)]
    ]


def test_a_launch_that_cannot_be_traced_runs_between_graphs(driver, tmp_path):
    (tmp_path / "k.cu").write_text(
        "__device__ int n; __global__ void add(int* x, int2 by) { n += by.y; }"
    )
    op = opkiln.load_op(tmp_path / "k.cu")

    def work(x, by):
        op.n.set(1)
        op.add.options(cooperative=True)[1, 1](None, by)
        return x + op.n.get()

    assert compiled(work, fullgraph=False)(torch.zeros(1), (ctypes.c_int * 2)(0, 5)) == 6


@pytest.mark.parametrize("place", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_kernel_between_inductors_own(place, mode):
    op = opkiln.load_op("traced.cu", source=KERNELS)

    def work(x):
        y = torch.empty_like(x)
        op["cube<float>"][(x.numel() + 255) // 256, 256](x + 1, y, x.numel())
        return y * 2

    work = compiled(work, backend="inductor", mode=mode)
    for _ in range(4):
        x = torch.rand(1000, device=place)
        assert_close(work(x).cpu().numpy(), 2 * cubed(x + 1), "float32")
