"""Device code is built from a copy of what was loaded, and keyed like host code."""

import shutil

import pytest
from support.devices import SimulatedGpu
from support.toolchains import nvcc, nvrtc

KERNEL = """
    #include "factor.h"
    template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = N * FACTOR; }
    __global__ void scale(float* x) { x[threadIdx.x] *= FACTOR; }
"""


@pytest.fixture
def op(node):
    node.env["OPKILN_NVRTC"] = str(nvrtc("13.0"))
    node.write("op/k.cu", KERNEL)
    node.write("op/factor.h", "#define FACTOR 2")
    return node.write("op/op.toml", 'sources = ["k.cu"]\nvariants = ["fill<float, {1, 2}>"]').parent


def states(node, op, arch="9.0", **options):
    report = node.report("prewarm", op, "--arch", arch, **options)
    return sorted(entry["state"] for entry in report if "kernel list" not in entry["name"])


def test_another_folder_and_reordered_architectures_hit(node, op):
    assert states(node, op, "8.0;9.0;9.0a") == ["built"] * 9
    copy = shutil.copytree(op, node.folder / "far/away")
    assert states(node, copy, "9.0a 8.0 9.0") == ["cached"] * 9


def test_a_header_that_only_the_real_compiler_reads(node, op):
    (op / "factor.h").write_text('#ifndef __clang__\n#include "../rtc.h"\n#endif')
    for factor in (2, 3):
        node.write("rtc.h", f"#define FACTOR {factor}")
        assert states(node, op) == ["built"] * 3


def test_explain_names_the_other_nvrtc(node, op):
    states(node, op, OPKILN_NVRTC=nvrtc("12.9"))
    report = node.opkiln("explain", op, "--arch", "9.0", status=1).stdout
    assert "NVRTC 13." in report and ", was NVRTC 12." in report


def test_a_handle_builds_later_kernels_from_what_it_loaded(kiln, op, driver):
    loaded = kiln.load(op)
    (op / "factor.h").write_text("#error edited")
    (op / "k.cu").unlink()
    gpu = SimulatedGpu(driver)
    values = gpu.tensor([0, 0], "float32")
    loaded["fill<float, 7>"][1, 2](values)
    assert gpu.read(values).tolist() == [14, 14]


def test_a_compile_error_shows_file_and_line(node, op):
    (op / "factor.h").write_text("#define FACTOR undeclared")
    errors = node.opkiln("prewarm", op, "--arch", "9.0", status=1).stderr
    assert "k.cu(4)" in errors and "undeclared" in errors


def test_the_real_compiler_confirms_each_signature(node, op):
    node.write(
        "k.cu",
        """
        #ifndef __clang__
        using real = double;
        #else
        using real = float;
        #endif
        __global__ void clear(real* x) { *x = 0; }
        """,
    )
    errors = node.opkiln("prewarm", "k.cu", "--arch", "9.0", status=1).stderr
    assert "parameters of clear depend on the compiler's own macros" in errors


@pytest.mark.parametrize(
    "source",
    [
        "\n__global__ void k(index_t n) {}",
        "\ntypedef index_t size;\n__global__ void k(size* n) {}",
        "\nstruct S { index_t a; };\n__global__ void k(S config) {}",
        "template <class T> using Same = T;\nusing A = Same<index_t>;\n__global__ void k(A a) {}",
        "using index = int;\n__global__ void k(index_t n) {}",
    ],
)
def test_an_unknown_type_never_passes_as_another(kiln, source):
    message = kiln.error("k.cu", source=source)
    assert "k.cu:2:" in message and "index_t" in message, message


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("absent<1>", "absent"),
        ("fill<float>", "fill"),
        ("fill<int,1>; int x", "not the name of a kernel"),
    ],
)
def test_a_wrong_instantiation_is_named(node, op, variant, words):
    (op / "op.toml").write_text(f'sources = ["k.cu"]\nvariants = ["{variant}"]')
    assert words in node.opkiln("prewarm", op, "--arch", "9.0", status=1).stderr


IDIOMS = """\ufeff
    #include <cuda.h>
    #include <cuda_runtime.h>
    #include <math.h>
    #include <mma.h>
    #include <stdint.h>
    __global__ void wide(const float4* x, half2* y, float limit = INFINITY) { y->x = M_PI_2; }
    static __global__ void hidden(uint64_t* x) { *x = UINT64_C(1); }
    namespace { __global__ void unnamed(half* x) { *x = HUGE_VALF; } }
    #if __CUDACC_VER_MAJOR__ >= 11 && CUDA_VERSION >= 11000
    __global__ void recent() {}
    #endif
"""


def test_common_idioms_load_and_compile(kiln, op):
    (op / "k.cu").write_text(IDIOMS)
    assert dir(kiln.load(op / "k.cu")) == ["hidden", "recent", "unnamed", "wide"]
    assert states(kiln.node, op / "k.cu") == ["built"]


def test_a_vector_pointer_takes_aligned_data_of_its_element(kiln, op, driver):
    path = kiln.node.write("wide.cu", "__global__ void last(float4* x) { x->x = x->w; }")
    last, gpu = kiln.load(path).last, SimulatedGpu(driver)
    with pytest.raises(ValueError, match="'x' is not aligned to 16"):
        last[1, 1](gpu.tensor([1, 2, 3, 4], "float32", offset=1))
    values = gpu.tensor([1, 2, 3, 4], "float32")
    last[1, 1](values)
    assert gpu.read(values).tolist() == [4, 2, 3, 4]


def test_parameters_are_those_of_the_gpu_at_hand(kiln, op, driver):
    source = """
        #if __CUDA_ARCH__ < 900
        __global__ void k(double* x) {}
        #else
        __global__ void k(float* x) {}
        #endif
    """
    launch = kiln.load("k.cu", source=source).k[0, 1]
    launch(SimulatedGpu(driver, 0).tensor([1], "float32"))
    launch(SimulatedGpu(driver, 1).tensor([1], "float64"))
    with pytest.raises(TypeError, match="must have dtype float64"):
        launch(SimulatedGpu(driver, 1).tensor([1], "float32"))


@pytest.mark.parametrize(
    "header", ["type_traits", pytest.param("cub/cub.cuh", marks=pytest.mark.slow)]
)
def test_nvcc_steps_in_for_headers_that_nvrtc_cannot_build(node, header):
    path = node.write(
        "k.cu",
        f"#include <{header}>\n__global__ void k(int* x) {{ *x = std::is_same_v<int, int>; }}",
    )
    assert states(node, path, CUDA_HOME=nvcc().parents[1]) == ["built"]
    assert states(node, path, CUDA_HOME=nvcc().parents[1]) == ["cached"]


@pytest.mark.parametrize("route", ["long flag", "forced", "odd name", "variable"])
def test_every_route_to_a_header_is_tracked(node, route):
    folder = "a`echo b`,c" if route == "odd name" else "inc"
    header = node.write(f"{folder}/n.h", "#define N 1")
    path = node.write(
        "src/k.cu", '#ifndef N\n#include "n.h"\n#endif\n__global__ void k(int* x) { *x = N; }'
    )
    options, variables = {
        "long flag": ([f"--flag=--include-path={header.parent}"], {"OPKILN_NVRTC": nvrtc("13.0")}),
        "forced": ([f"--flag=--pre-include={header}"], {"OPKILN_NVRTC": nvrtc("13.0")}),
        "odd name": (["--include", header.parent], {"OPKILN_NVCC": nvcc()}),
        "variable": ([], {"OPKILN_NVCC": nvcc(), "NVCC_APPEND_FLAGS": f"-I{header.parent}"}),
    }[route]
    command = ["prewarm", path, "--arch", "9.0", *options]
    node.opkiln(*command, **variables)
    node.opkiln(*command, "--check", **variables)
    header.write_text("#define N 2")
    node.opkiln(*command, "--check", status=1, **variables)


def test_a_header_that_appears_later_or_shadows_the_toolkits(node, op):
    text = "#include <tile.h>\n#include <cuda_fp16.h>\n__global__ void k(int* x) { *x = TILE; }"
    command = ["prewarm", node.write("k.cu", text), "--include", "inc", "--arch", "9.0"]
    assert "tile.h" in node.opkiln(*command, status=1).stderr
    node.write("inc/tile.h", "#define TILE 4")
    node.opkiln(*command)
    node.write("inc/cuda_fp16.h", "#ifndef __clang__\n#error the users own\n#endif")
    assert "the users own" in node.opkiln(*command, status=1).stderr


@pytest.mark.parametrize("compiler", ["NVRTC", "NVCC"])
def test_an_options_value_takes_no_other_option_with_it(node, compiler):
    path = node.write("k.cu", "__global__ void k(float* x) { *x = sinf(*x) / FOO; }")
    chosen = {f"OPKILN_{compiler}": nvcc() if compiler == "NVCC" else nvrtc("13.0")}
    for last in ("--use_fast_math", "-w"):
        flags = [f"--flag={flag}" for flag in ("-Xcompiler", "-DFOO=3", last)]
        node.opkiln("prewarm", path, "--arch", "9.0", *flags, **chosen)
    assert len({row["artifact"] for row in node.report("ls") if row["kind"] == "device"}) == 2
