"""A torch extension's kernel, built for the GPU that is here and run on it."""

import shutil
from pathlib import Path

import opkiln.torch
import pytest
import torch

# Without torch's headers, which would take nvcc minutes.
HOST = """
#include <pybind11/pybind11.h>
int scale(unsigned long x, int n, float a, unsigned long stream);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", scale); }
"""
DEVICE = """
__global__ void kernel(float* x, int n, float a) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = x[i] * a + %d;
}
int scale(unsigned long x, int n, float a, unsigned long stream) {
  kernel<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>((float*)x, n, a);
  return cudaGetLastError();
}
"""


@pytest.mark.unsanitized
def test_a_kernel_runs_and_so_does_its_edit(tmp_path, monkeypatch):
    if not shutil.which("nvcc") and not Path("/usr/local/cuda/bin/nvcc").exists():
        pytest.skip("needs nvcc")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    (tmp_path / "host.cpp").write_text(HOST)
    modules = []
    for offset in (1, 2):
        (tmp_path / "device.cu").write_text(DEVICE % offset)
        modules.append(opkiln.torch.load("scale", [tmp_path / "host.cpp", tmp_path / "device.cu"]))
    for offset, module in enumerate(modules, 1):
        x = torch.arange(1000, dtype=torch.float32, device="cuda")
        assert module.scale(x.data_ptr(), 1000, 2.0, torch.cuda.current_stream().cuda_stream) == 0
        assert x.tolist() == [2.0 * i + offset for i in range(1000)]
