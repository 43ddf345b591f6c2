"""Users' kernels, through the real NVRTCs and the real nvcc."""

import os
import subprocess

import pytest
from support import toolchains

FILL = "template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = N; }\n"


def compiler(name):
    if name == "nvcc":
        return {"OPKILN_NVCC": toolchains.nvcc()}
    return {"OPKILN_NVRTC": toolchains.nvrtc(name)}


def prewarm(node, source, arch="8.0", settings="", folder="op", **options):
    node.write(f"{folder}/kernel.cu", source)
    node.write(f"{folder}/op.toml", f'sources = ["kernel.cu"]\n{settings}')
    result = node.opkiln("prewarm", node.folder / folder, "--arch", arch, **options)
    return result.stdout + result.stderr


def images(node):
    return [row for row in node.report("ls") if row["target"].startswith(("sm_", "compute_"))]


@pytest.mark.parametrize("name", ["11.8", "13.0", "nvcc"])
def test_nvccs_usual_flags_and_cpp17_work_with_either_compiler(node, name):
    source = """
        constexpr int pair[] = {PAIR};
        static_assert(pair[1] == 2 && sizeof(TEXT) == sizeof("$HOME `id`"));
        constexpr float twice(float x) { return 2 * x; }
        template <class T> __global__ void scale(T* x) {
          if constexpr (sizeof(T) == 4) { *x = twice(*x); }
        }
    """
    settings = """
variants = ["scale<float>"]
defines = { PAIR = "1,2", TEXT = '"$HOME `id`"' }
cuda_flags = ["-O3", "--use_fast_math", "-lineinfo", "--expt-relaxed-constexpr", "-Xptxas", "-O3",
              "-Xcompiler", "-fPIC", "-gencode", "arch=compute_75,code=sm_75", "--threads", "2"]
    """
    prewarm(node, source, settings=settings, **compiler(name))
    assert {(row["variant"], row["target"]) for row in images(node)} == {("scale<float>", "sm_80")}


@pytest.mark.parametrize("name", ["11.8", "12.9", "13.0", "nvcc"])
def test_cudas_own_headers_and_the_c_types_are_there(node, name):
    source = """
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cuda_runtime.h>
        #include <math.h>
        #include <stdio.h>
        #include <cfloat>
        #include <cstdint>
        __global__ void widen(const __half* x, __nv_bfloat16* y, int64_t n, std::uint8_t fill) {
          y[n] = __float2bfloat16(fminf(__half2float(x[n]), FLT_MAX) + fill + INT32_MAX);
        }
    """
    prewarm(node, source, **compiler(name))
    assert len(images(node)) == 1


@pytest.mark.parametrize("name", ["13.0", pytest.param("12.9", marks=pytest.mark.slow)])
def test_cub_is_there(node, name):
    source = """
        #include <cstdint>
        #include <cub/warp/warp_reduce.cuh>
        __global__ void total(float* x, int64_t at) {
          __shared__ cub::WarpReduce<float>::TempStorage storage;
          x[at] = cub::WarpReduce<float>(storage).Sum(x[threadIdx.x]);
        }
    """
    prewarm(node, source, **compiler(name))
    assert len(images(node)) == 1


@pytest.mark.parametrize("name", ["13.0", pytest.param("nvcc", marks=pytest.mark.slow)])
def test_a_deep_header_with_size_and_mtime_kept_and_then_its_shadow(node, name):
    def artifacts():
        source = "#include <a.cuh>\n__global__ void k(int* x) { *x = N; }"
        prewarm(node, source, settings='includes = ["one", "two"]', **compiler(name))
        return len({row["artifact"] for row in images(node)})

    node.write("op/two/a.cuh", "#include <deep.cuh>")
    deep = node.write("op/two/deep.cuh", "#define N 1")
    assert artifacts() == 1
    before = deep.stat()
    deep.write_text("#define N 2")
    os.utime(deep, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert artifacts() == 2
    node.write("op/one/deep.cuh", "#define N 3")
    assert artifacts() == 3


def test_three_targets_give_three_images_and_ptx_a_fourth(node):
    prewarm(node, "__global__ void k() {}", "8.0 9.0+PTX 9.0a", **compiler("12.9"))
    assert sorted(row["target"] for row in images(node)) == [
        "compute_90",
        "sm_80",
        "sm_90",
        "sm_90a",
    ]


def test_an_ops_own_suffix_is_honoured(node):
    source = '__global__ void k() { asm("wgmma.fence.sync.aligned;"); }'
    prewarm(node, source, "9.0", 'cuda_flags = ["-arch=sm_90a"]', **compiler("12.9"))
    assert [row["target"] for row in images(node)] == ["sm_90a"]


def test_a_target_that_cannot_be_built_names_the_version_needed(node):
    output = prewarm(node, "__global__ void k() {}", "10.0a", status=1, **compiler("11.8"))
    assert "sm_100a needs CUDA 12.8 or later" in output


@pytest.mark.parametrize("name", ["13.0", "nvcc"])
def test_an_error_that_only_the_real_compiler_sees_has_file_and_line(node, name):
    source = '__global__ void k() {}\n#if __CUDA_ARCH__ == 890\n#error "not on Ada"\n#endif\n'
    output = prewarm(node, source, "8.9", status=1, **compiler(name))
    assert "not on Ada" in output
    assert "kernel.cu(3)" in output or "kernel.cu:3" in output


@pytest.mark.parametrize("name", ["13.0", "nvcc"])
def test_the_image_does_not_depend_on_any_folder(make_node, name):
    source = "__global__ void k(char* x) { *x = __FILE__[threadIdx.x]; }"
    nodes = [make_node(**compiler(name)) for _ in range(2)]
    for node, folder in zip(nodes, ["op", "somewhere/else/op"]):
        prewarm(node, source, settings='cuda_flags = ["-lineinfo"]', folder=folder)
    first, second = ({(row["key"], row["artifact"]) for row in images(node)} for node in nodes)
    assert first == second != set()


def test_compiling_never_loads_the_driver(node, bare_nvrtc):
    library, loaded = bare_nvrtc("12.9", node.folder / "lib"), node.folder / "loaded"
    spy = f'int creat(); __attribute__((constructor)) void tell() {{ creat("{loaded}", 0600); }}'
    build = ["cc", "-shared", "-w", "-xc", "-", "-o", library.with_name("libcuda.so.1")]
    subprocess.run(build, input=spy, text=True, check=True)
    prewarm(node, "__global__ void k() {}", OPKILN_NVRTC=library)
    assert images(node)
    assert not loaded.exists()


def test_another_build_of_one_version_is_another_toolchain(node, bare_nvrtc):
    library = bare_nvrtc("11.8", node.folder / "lib")
    prewarm(node, "__global__ void k() {}", OPKILN_NVRTC=bare_nvrtc("11.8"))
    prewarm(node, "__global__ void k() {}", OPKILN_NVRTC=library)
    assert len(images(node)) == 1
    with library.with_name("libnvrtc-builtins.so.11.8").open("ab") as builtins:
        builtins.write(b"patched")
    prewarm(node, "__global__ void k() {}", OPKILN_NVRTC=library)
    assert len(images(node)) == 2


def test_nvccs_hidden_flags_are_in_the_key(node):
    for flags in (None, "--fmad=false"):
        prewarm(node, "__global__ void k() {}", NVCC_APPEND_FLAGS=flags, **compiler("nvcc"))
    assert len(images(node)) == 2


@pytest.fixture
def future_gcc(node):
    """A folder for PATH, whose g++ claims to be version 99."""
    script = '#!/bin/sh\nexec /usr/bin/g++ -U__GNUC__ -D__GNUC__=99 "$@"\n'
    path = node.write("future/g++", script)
    path.chmod(0o755)
    return path.parent


def test_a_host_compiler_that_nvcc_accepts_is_found(node, future_gcc):
    variables = {"PATH": f"{future_gcc}:{os.environ['PATH']}", "CXX": None, **compiler("nvcc")}
    prewarm(node, FILL, settings='variants = ["fill<int, 1>"]', **variables)
    assert [row["toolchain"] for row in images(node)] == ["nvcc 13.0"]


def test_without_one_nvccs_limit_is_named(node, future_gcc):
    variables = {"PATH": future_gcc, "CXX": None, **compiler("nvcc")}
    output = prewarm(node, "__global__ void k() {}", status=1, **variables)
    assert "gcc versions later than 15 are not supported" in output


def test_the_users_host_compiler_is_not_overridden(node, future_gcc):
    settings = f'cuda_flags = ["-ccbin", "{future_gcc}/g++"]'
    output = prewarm(node, "__global__ void k() {}", "8.0", settings, status=1, **compiler("nvcc"))
    assert "unsupported GNU version" in output


def test_an_op_that_asks_for_nvcc_gets_it_whatever_nvrtc_is_named(node):
    source = "#include <type_traits>\n__global__ void k(int* x) { *x = std::rank_v<int[1]>; }"
    home = toolchains.nvcc().parents[1]
    prewarm(node, source, "8.0", 'compiler = "nvcc"', CUDA_HOME=home, **compiler("11.8"))
    assert [row["toolchain"] for row in images(node)] == ["nvcc 13.0"]
