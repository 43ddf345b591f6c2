"""A small op with host code, a plain kernel and templates, and a job that runs it."""

import collections
import platform
import re

from support import driver

KERNELS = """
    #ifndef VALUE
    #define VALUE 1
    #endif
    template <class T, int factor>
    __global__ void fill(T* x) { x[threadIdx.x] = factor * VALUE; }
    __global__ void negate(float* x) { x[threadIdx.x] = -x[threadIdx.x]; }
"""
HOST = """
    #include <opkiln/op.h>
    extern "C" int answer() { return 42; }
    extern "C" void twos(const opkiln::Context& context, double* x) {
      context.launch("fill<double, 2>", {{1}, {4}}, x);
    }
"""
# The host library, the kernel list, the plain kernels and the four variants.
TASKS = 7

OLDEST_CPU = "x86-64" if platform.machine() == "x86_64" else "armv8-a"
NO_TOOLS = {"OPKILN_NO_COMPILE": 1, "OPKILN_NVRTC": "/absent/libnvrtc.so", "CXX": "/absent/c++"}

ON_THE_GPU = """
        import opkiln
        from support.devices import SimulatedGpu
        from support.driver import Driver

        gpu = SimulatedGpu(Driver())
        x, y = gpu.zeros(4), gpu.zeros(4, "float64")
"""
JOB = f"""{ON_THE_GPU}
        op = opkiln.load_op("./op")
        op["fill<float, 1>"][1, 4](x)
        op.negate[1, 4](x)
        op.twos(y)
        assert (op.answer(), *gpu.read(x), *gpu.read(y)) == (42, *[-1] * 4, *[2] * 4)
"""


def write_op(node, variants="fill<{float,double},{1,2}>"):
    node.write("op/kernels.cu", KERNELS)
    node.write("op/host.cpp", HOST)
    manifest = f'sources = ["host.cpp", "kernels.cu"]\nvariants = ["{variants}"]'
    return node.write("op/op.toml", manifest).parent


def gpu_of(gpus="9.0", version="13.0"):
    return driver.environment(gpus, version)


def states(report):
    return collections.Counter(entry["state"] for entry in report)


def built(output):
    """The names in prewarm's lines, which srun may have labelled."""
    return re.findall(r"^(?: *\d+: )?built: (.*) \(", output, re.MULTILINE)
