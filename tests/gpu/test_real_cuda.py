"""CUDA's own types, and blocks that wait for each other."""

import opkiln
import pytest
import torch

SOURCE = """
    #include <cooperative_groups.h>
    #include <cuda_fp8.h>
    #include <cuda/std/complex>
    namespace groups = cooperative_groups;
    using Complex = cuda::std::complex<float>;
    __global__ void widen(const __nv_fp8_e4m3* x, float* y, __half a) {
      y[threadIdx.x] = float(x[threadIdx.x]) * __half2float(a);
    }
    __global__ void turn(Complex* x, Complex by) { x[threadIdx.x] *= by; }
    __global__ void rotate(int* x) {
      const int next = x[(blockIdx.x + 1) % gridDim.x];
      groups::this_grid().sync();
      x[blockIdx.x] = next;
    }
    #if __CUDA_ARCH__ >= 900
    __global__ void rank(int* x) { x[blockIdx.x] = groups::this_cluster().block_rank(); }
    #endif
"""


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op("real.cu", source=SOURCE)


def test_float8_half_and_complex(op):
    x, y = torch.tensor([0.5, -3, 448], device="cuda"), torch.empty(3, device="cuda")
    op.widen[1, 3](x.to(torch.float8_e4m3fn), y, 2.0)
    assert y.tolist() == [1, -6, 896]
    z = torch.tensor([1 + 2j], device="cuda")
    op.turn[1, 1](z, 1j)
    assert z.tolist() == [-2 + 1j]


def test_a_grid_waits_for_itself(op):
    x = torch.arange(8, dtype=torch.int32, device="cuda")
    op.rotate.options(cooperative=True)[8, 1](x)
    assert x.tolist() == [*range(1, 8), 0]


def test_clusters(op):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    x = torch.empty(8, dtype=torch.int32, device="cuda")
    op.rank.options(cluster=4)[8, 1](x)
    assert x.tolist() == [0, 1, 2, 3] * 2
