"""Files as people write them for nvcc, with the real headers of each toolkit."""

import inspect

import pytest
from support import dlpack, toolchains

pytestmark = pytest.mark.extended

TYPES = """
    #include <cuComplex.h>
    #include <cuda.h>
    #include <cuda_bf16.h>
    #include <cuda_fp8.h>
    #include <cmath>
    #include <cstdint>
    typedef __nv_fp8_e4m3 small;
    __global__ void narrow(small* y, const __nv_fp8x4_e5m2*, float* x) {
      *y = small(std::sinh(*x));
    }
    __global__ void turn(cuFloatComplex* x, cuDoubleComplex by) { x[0] = cuConjf(x[0]); }
    __global__ void add(__half* x, __half a, __nv_bfloat16 b, uint n) { x[n] = a; }
    __global__ void fetch(float* x, cudaTextureObject_t t) { *x = tex1Dfetch<float>(t, 0); }
    __global__ void overloaded(int64_t*) {}
    __global__ void overloaded(const small*) {}
    #if CUDA_VERSION >= 12000
    __global__ void tiled(const __grid_constant__ CUtensorMap map) {}
    #endif
"""


def toolkit(name):
    if name == "nvcc":
        return {"OPKILN_NVCC": toolchains.nvcc()}
    return {"OPKILN_NVRTC": toolchains.nvrtc(name)}


def annotations(function):
    return [each.annotation for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["11.8", "12.9", "13.0", "nvcc"])
def test_each_toolkits_types_are_read_and_built(kiln, name):
    path = kiln.node.write("k.cu", TYPES)
    op = kiln.load(path, toolkit(name))
    assert ("tiled" in dir(op)) == (name != "11.8")
    assert annotations(op.add) == ["__half *", "__half", "__nv_bfloat16", "uint"]
    kiln.node.opkiln("prewarm", path, "--arch", "9.0", **toolkit(name))


@pytest.fixture
def on_gpu(driver):
    """Memory of any DLPack type. It is enough for a launch with an empty grid."""

    def make(code, bits):
        tensor = dlpack.Tensor(driver.upload(bytes(64)), (dlpack.CUDA, 0), "uint8", (4,), (1,), 0)
        tensor.set_type(code, bits)
        return tensor

    return make


def test_float8_and_complex_tensors_are_told_apart(kiln, on_gpu):
    source = (
        TYPES
        + """
        #include <cuda/std/complex>
        using cuda::std::complex;
        __global__ void twice(complex<float>* x, complex<float> by) { *x *= by; }
    """
    )
    op = kiln.load("k.cu", source=source)
    e4m3, e5m2, floats, complex64 = on_gpu(10, 8), on_gpu(12, 8), on_gpu(2, 32), on_gpu(5, 64)
    op.narrow[0, 1](e4m3, e5m2, floats)
    op.turn[0, 1](complex64, 1j)
    op.twice[0, 1](complex64, 2 + 1j)
    op.tiled[0, 1](bytes(128))
    with pytest.raises(TypeError, match=r"'y' must have dtype float8_e4m3fn .* not float8_e5m2"):
        op.narrow[0, 1](e5m2, e5m2, floats)
    with pytest.raises(TypeError, match="'x' must have dtype complex64"):
        op.twice[0, 1](floats, 1j)


FOR_NVCC = {
    "launcher": """
        #include <vector>
        __global__ void k(float* x) { *x = 1; }
        void k(std::vector<float*>& all) { for (float* x : all) k<<<1, 32>>>(x); }
        int main() { cudaDeviceSynchronize(); }
    """,
    "through cublas": """
        #include <cublas_v2.h>
        using element = __nv_bfloat16;
        __global__ void k(element* x, cudaPitchedPtr rows) { *x = __float2bfloat16(1.f); }
    """,
    "implied includes": "__global__ void k(int64_t* x, ushort n) { *x = INT_MAX + n; }",
    "grid sync": """
        #include <cooperative_groups.h>
        __global__ void k(int* x) { *x = 1; cooperative_groups::this_grid().sync(); *x += 1; }
    """,
    "thrust": """
        #include <thrust/complex.h>
        __device__ __managed__ int count;
        __global__ void k(thrust::complex<double>* x) { *x = thrust::conj(*x); ++count; }
    """,
}


@pytest.mark.parametrize("name", FOR_NVCC)
def test_what_nvcc_builds_is_taken(kiln, name):
    path = kiln.node.write("k.cuh", FOR_NVCC[name])
    assert f"k({annotations(kiln.load(path).k)[0].replace(' *', '*')} x" in FOR_NVCC[name]
    kiln.node.opkiln("prewarm", path, "--arch", "9.0")


def test_without_nvcc_the_remedy_is_named(node):
    path = node.write("k.cu", "__global__ void k() {}\nvoid go() { k<<<1, 1>>>(); }")
    errors = node.opkiln("prewarm", path, "--arch", "9.0", status=1, **toolkit("13.0")).stderr
    assert "`opkiln toolkit install`" in errors


def test_a_list_made_without_headers_is_made_again_with_them(kiln, bare_nvrtc):
    path = kiln.node.write("k.cu", TYPES)
    blind = kiln.load(path, {"OPKILN_NVRTC": bare_nvrtc("12.9")})
    assert "tiled" not in dir(blind)
    assert list(inspect.signature(blind.narrow).parameters) == ["arguments", "keywords"]
    assert annotations(kiln.load(path, toolkit("13.0")).narrow)[0] == "small *"
    assert kiln.compiles() == 2
    assert "tiled" in dir(kiln.load(path, {"OPKILN_NVRTC": bare_nvrtc("12.9")}))
    assert kiln.compiles() == 2
