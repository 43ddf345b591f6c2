"""Sources that were written for an older torch, CUDA, C++ library or setuptools."""

import re
import sys

import pytest
from support import toolchains

MAIN = 'extern "C" long answer() { return %s; }\n'


def project(index, files, setup=""):
    sources = [name for name in files if name.endswith((".cpp", ".cu"))]
    return index.project("old", native=False, files=files, setup=f"{sources = }\n{setup}")


def answer(user):
    """Each call is a new process, since a library is loaded only once under one name."""
    code = f"import ctypes; print(ctypes.CDLL('{user.site}/old/lib.so').answer())"
    return int(user.run(user.interpreter, "-c", code).stdout)


@pytest.fixture
def venv(make_venv):
    return make_venv(torch=None)


@pytest.fixture
def nvcc_venv(venv):
    venv.env["PATH"] = f"{toolchains.nvcc().parent}:/usr/bin:/bin"
    return venv


def test_headers_that_once_came_with_others(venv, index):
    texts = {
        "a.cpp": "long digits() { std::array<uint8_t, 2> a{FLT_DIG, 1}; return a[0] + a[1]; }\n",
        "b.cpp": "long digits();\n" + MAIN % "digits() + FLT_RADIX",
    }
    folder = project(index, texts)
    venv.plain(folder, status=1)
    said = venv.own("install", folder).stderr
    assert answer(venv) == 6 + 1 + 2
    assert sorted(re.findall(r"including <(\S+)>", said)) == ["array", "cstdint", "float.h"]
    assert {name: (folder / name).read_text() for name in texts} == texts


def test_a_header_is_not_put_before_a_macro_that_configures_it(venv, index):
    source = "#define _GLIBCXX_USE_CXX11_ABI 0\n" + MAIN % "sizeof(uint8_t)"
    said = venv.own("install", project(index, {"a.cpp": source}), status=1).stderr
    assert "a.cpp:2:" in said and "including" not in said


def test_a_lerp_of_its_own_under_cpp20(venv, index):
    source = "#include <math.h>\nfloat lerp(float a, float b, float t) { return a + b + t; }\n"
    source += MAIN % "lerp(1.f, 2.f, 4.f) * std::lerp(0.f, 20.f, .5f)"
    folder = project(index, {"a.cpp": source}, "flags = ['-std=c++20']")
    venv.plain(folder, status=1)
    assert "lerp" in venv.own("install", folder).stderr
    assert answer(venv) == 7 * 10


def test_a_label_that_the_build_adds_to_the_version(make_venv, index, tool):
    venv = make_venv(tool, torch=None)
    index.sdist("old", setup="version += '+cu130'", native=False)
    venv.own("install", "old==1.0")
    assert list(venv.site.glob("old-1.0+cu130.dist-info"))


def test_only_a_packages_own_sources_get_headers(venv, index):
    """A build that tests what the compiler accepts gets the compiler's own answer."""
    probes = """
        import subprocess, tempfile
        for folder in (tempfile.mkdtemp(), "CMakeFiles/CMakeScratch"):
            subprocess.run(["mkdir", "-p", folder])
            open(f"{folder}/probe.cpp", "w").write("float x = FLT_MAX;")
            assert subprocess.run(["g++", "-c", "probe.cpp"], cwd=folder).returncode == 1
    """
    venv.own("install", index.project("old", native=False, setup=probes))
    venv.write("mine.cpp", "float x = FLT_MAX;")
    assert "FLT_MAX" in venv.own("cc", "g++", "-c", "mine.cpp", status=1).stderr


def test_a_kernel_template_that_another_file_instantiates(nvcc_venv, index):
    declaration = "template <bool B> __global__ void fill(float* x)"
    files = {
        "fill.cu": declaration + " { *x = B; }\ntemplate __global__ void fill<true>(float*);",
        "call.cu": declaration + ";\nvoid call(float* x) { fill<true><<<1, 1>>>(x); }",
    }
    libraries = toolchains.nvcc().parents[1] / "lib"
    setup = f"link = ['-L{libraries}', '-lcudart_static', '-lstdc++']"
    said = nvcc_venv.own("install", project(index, files, setup)).stderr
    assert said.count("as before CUDA 13") == 1 and "lib.so loads" in said


def test_a_host_file_finds_the_headers_that_cuda_13_moved(venv, index):
    source = "#include <thrust/version.h>\n" + MAIN % "THRUST_MAJOR_VERSION"
    setup = f"flags = ['-I{toolchains.nvcc().parents[1]}/include']"
    said = venv.own("install", project(index, {"a.cpp": source}, setup)).stderr
    assert "include/cccl" in said and answer(venv) == 3


def test_a_setup_py_that_imports_pkg_resources(venv, index):
    index.wheel("setuptools", "80.0", {"pkg_resources/__init__.py": ""})
    index.wheel("setuptools", "84.0")
    folder = index.project(
        "old", native=False, setup="import pkg_resources", requires=["setuptools"]
    )
    assert "pkg_resources" in venv.plain(folder, status=1).stderr
    assert "still has pkg_resources" in venv.own("install", folder).stderr
    assert not list(venv.site.glob("setuptools*"))


def test_a_usual_tool_that_is_not_declared(venv, index):
    index.wheel("psutil", "1.0")
    folder = index.project("old", native=False, setup="def before(): import psutil")
    assert "with psutil" in venv.own("install", folder).stderr
    assert not list(venv.site.glob("psutil*"))


REMOVED_FROM_CUDA = """
#include <cub/block/block_reduce.cuh>
#include <cstdio>

struct Twice : thrust::unary_function<int, int> {
  __host__ __device__ int operator()(int x) const { return 2 * x; }
};

__global__ void reduce(float* out) {
  using Reduce = cub::BlockReduce<float, 32>;
  __shared__ Reduce::TempStorage storage;
  cub::CountingInputIterator<int> from_five(5);
  cub::TransformInputIterator<int, Twice, cub::CountingInputIterator<int>> twice(from_five, {});
  const float own = twice[cub::LaneId()] + cub::ConstantInputIterator<int>(3)[7];
  const float sum = Reduce(storage).Reduce(own, cub::Sum());
  cub::CTA_SYNC();
  const float most = Reduce(storage).Reduce(own, cub::Max());
  if (threadIdx.x == 0) out[0] = sum, out[1] = cub::Min()(most, FLT_MAX);
}

extern "C" long answer() {
  float *on_device, results[2];
  cudaMalloc(&on_device, sizeof(results));
  reduce<<<1, 32>>>(on_device);
  cudaThreadSynchronize();
  cudaMemcpy(results, on_device, sizeof(results), cudaMemcpyDeviceToHost);
  return thrust::get<0>(thrust::make_tuple(1000 * results[0] + results[1]));
}
"""


def simulate(venv, index, source):
    """What the install said, and the library's answer on the simulator."""
    libraries = toolchains.nvcc().parents[1] / "lib"
    setup = "flags = ['-std=c++14', '-gencode=arch=compute_90,code=[sm_90,compute_90]']\n"
    setup += f"link = ['-L{libraries}', '-lcudart_static', '-lstdc++']"
    said = venv.own("install", project(index, {"a.cu": source}, setup)).stderr
    code = f"import ctypes; print(ctypes.CDLL('{venv.site}/old/lib.so').answer())"
    printed = venv.run(toolchains.ROOT / "tests/simulator/run", sys.executable, "-c", code)
    return said, int(printed.stdout)


@pytest.mark.slow
def test_what_cuda_13_removed_keeps_its_meaning(nvcc_venv, index):
    said, result = simulate(nvcc_venv, index, REMOVED_FROM_CUDA)
    assert "supplying cub::Sum" in said or "supplying cub::Count" in said
    values = [2 * (5 + lane) + 3 for lane in range(32)]
    assert result == 1000 * sum(values) + max(values)


DEBUG_SYNCHRONOUS = """
#define CUB_WRAPPED_NAMESPACE own
#include <cub/cub.cuh>
#include <thrust/reduce.h>

extern "C" long answer() {
  int values[] = {3, 9, 4, 0, 0}, *numbers;
  void* storage;
  size_t bytes = 0;
  cudaMalloc(&numbers, sizeof(values));
  cudaMemcpy(numbers, values, sizeof(values), cudaMemcpyHostToDevice);
  own::cub::DeviceReduce::Sum(NULL, bytes, numbers, numbers + 3, 3, 0, false);
  cudaMalloc(&storage, bytes);
  own::cub::DeviceReduce::Sum(storage, bytes, numbers, numbers + 3, 3, cudaStreamLegacy, true);
  own::cub::DeviceReduce::Max(storage, bytes, numbers, numbers + 4, 3);
  cudaMemcpy(values, numbers, sizeof(values), cudaMemcpyDeviceToHost);
  return 100 * values[3] + values[4];
}
"""


@pytest.mark.slow
def test_cubs_algorithms_ignore_debug_synchronous_again(nvcc_venv, index):
    said, result = simulate(nvcc_venv, index, DEBUG_SYNCHRONOUS)
    assert "debug_synchronous" in said and result == 100 * (3 + 9 + 4) + 9


REMOVED_FROM_TORCH = """
#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>
#include <THC/THC.h>
#include <c10/util/Logging.h>

extern THCState* state;

void wait() { THCudaCheck(cudaStreamSynchronize(THCState_getCurrentStream(state))); }

extern "C" long answer() {
  const at::Tensor x = at::empty({3}, at::kDouble);
  AT_CHECK(x.numel() == 3, "the size is wrong");
  THArgCheck(x.is_contiguous(), 1, "%d dimensions have gaps", 1);
  CHECK_EQ(x.dim(), 1) << "the rank is wrong";
  const long size = AT_DISPATCH_FLOATING_TYPES(x.type(), "size", [&] { return sizeof(scalar_t); });
  return 100 * size + THCCeilDiv(7, 2);
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.cpp", "a.cu"])
def test_what_torch_removed_keeps_its_meaning(user, name):
    setup = f"""
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        builder = BuildExtension.with_options(no_python_abi_suffix=True)
        modules = [CUDAExtension("old", ["{name}"])]
        setup(name="old", ext_modules=modules, cmdclass={{"build_ext": builder}})
    """
    folder = user.write(f"old-{name}/setup.py", setup).parent
    user.write(folder / name, REMOVED_FROM_TORCH)
    said = user.own("install", "-e" if name == "a.cpp" else "--no-deps", folder).stderr
    assert "supplying AT_DISPATCH(x.type())" in said and "not cached" not in said
    (library,) = [*folder.glob("old.so"), *user.site.glob("old.so")]
    assert user.evaluate(f"import ctypes; print(ctypes.CDLL('{library}').answer())") == "804"
    user.run(user.interpreter, "-m", "pip", "uninstall", "-y", "old")
