"""Libraries that nvcc has built run on the simulator, however they link the CUDA runtime."""

import sys

import pytest
from support import toolchains
from support.driver import SIMULATE, read_calls

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("driver")]

LIBRARY = """
    #include <cstdio>
    __constant__ float shift;
    template <int N> __global__ void scale(float* x) {
      x[threadIdx.x] = N * x[threadIdx.x] + shift;
    }
    extern "C" void run() {
      float values[] = {1, 2}, half = 0.5, *x = nullptr;
      cudaMalloc(&x, sizeof values);
      cudaMemcpyToSymbol(shift, &half, sizeof half);
      cudaMemcpy(x, values, sizeof values, cudaMemcpyHostToDevice);
      scale<3><<<1, 2>>>(x);
      cudaMemcpy(values, x, sizeof values, cudaMemcpyDeviceToHost);
      printf("%g %g: %s", values[0], values[1], cudaGetErrorString(cudaGetLastError()));
    }
"""


@pytest.fixture
def built(node):
    def build(*flags):
        folder = toolchains.nvcc().parents[1] / "lib"
        node.write("scale.cu", LIBRARY)
        options = "-shared", "-Xcompiler=-fPIC", f"-L{folder}", f"-Xlinker=-rpath={folder}"
        node.run(toolchains.nvcc(), "scale.cu", "-o", "scale.so", *options, *flags)
        code = "import ctypes; ctypes.CDLL('./scale.so').run()"
        return lambda **more: node.run(SIMULATE, sys.executable, "-c", code, **more).stdout

    return build


@pytest.mark.parametrize(
    "flags",
    [
        "-arch=sm_80 -cudart=static -Xfatbin=-compress-all",
        "-arch=sm_90 -cudart=none -l:libcudart.so.13 -Xfatbin=-compress-all -compress-mode=speed",
    ],
    ids=["static, zstd", "shared, lz4"],
)
def test_a_kernel_with_ptx_runs(built, flags):
    assert built(*flags.split())() == "3.5 6.5: no error"


def test_machine_code_alone_gets_as_far_as_the_launch(built, node):
    program, log = built("-gencode=arch=compute_90,code=sm_90"), node.folder / "log"
    assert "only machine code; in _Z5scaleILi3EEvPf" in program()
    assert program(SIMULATOR_LAUNCHES="run-or-drop", SIMULATOR_LOG=log) == "1 2: no error"
    (launch,) = read_calls(log).launches()
    assert (launch["kernel"], launch["block"]) == ("_Z5scaleILi3EEvPf", [2, 1, 1])
    assert "no kernel image" in program(SIMULATOR_GPUS="8.6")
