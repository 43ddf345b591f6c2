"""Each kind of image that opkiln builds loads and runs."""

import pytest

KERNELS = """
    #include <cstdint>
    #include <cuda_fp16.h>
    namespace {
    template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = N + threadIdx.x; }
    }
    __global__ void widen(const __half* x, float* y, int64_t n) {
      if (threadIdx.x < n) { y[threadIdx.x] = __half2float(x[threadIdx.x]); }
    }
"""

LAUNCHES = """
    import opkiln, torch
    op = opkiln.load_op("./op")
    x = torch.zeros(64, device="cuda")
    op["fill<float, 4>"][1, 64](x)
    assert x.tolist() == list(range(4, 68))
    op.widen[1, 64](-x.half(), x, 32)
    assert x.tolist() == [*range(-4, -36, -1), *range(36, 68)]
"""


@pytest.mark.parametrize(("compiler", "name"), [("auto", "NVRTC"), ("nvcc", "nvcc")])
def test_a_users_kernels_run(node, compiler, name):
    found = node.report("doctor")["cuda"]["toolchains"]
    if not any(each["name"].startswith(name) and not each["problem"] for each in found):
        pytest.skip(f"this GPU's machine has no {name}")
    node.write("op/kernels.cu", KERNELS)
    settings = f'sources = ["kernels.cu"]\ncompiler = "{compiler}"\ncuda_flags = ["-lineinfo"]'
    node.write("op/op.toml", settings)
    node.python(LAUNCHES)
    images = [row for row in node.report("ls") if row["target"].startswith("sm_")]
    assert [row["toolchain"].split()[0] for row in images] == [name] * 2


def test_prewarmed_ptx_runs_where_nothing_may_be_compiled(node):
    source = node.write("k.cu", "__global__ void mark(float* x) { *x = 7; }")
    driver = node.report("doctor")["cuda"]["driver"]
    node.opkiln("prewarm", source, "--arch", "compute_75", "--cuda", driver)
    code = """
        import opkiln, torch
        x = torch.zeros(1, device="cuda")
        opkiln.load_op("k.cu").mark[1, 1](x)
        assert x.item() == 7
    """
    node.python(code, OPKILN_NO_COMPILE=1)
