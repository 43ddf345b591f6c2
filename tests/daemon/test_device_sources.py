"""Device code is built from a copy of what was loaded, and keyed like host code."""

import shutil

import pytest
from support.devices import SimulatedGpu
from support.toolchains import nvrtc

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
    (op / "factor.h").write_text('#ifdef __CUDACC_RTC__\n#include "../rtc.h"\n#endif')
    for factor in (2, 3):
        node.write("rtc.h", f"#define FACTOR {factor}")
        assert states(node, op) == ["built"] * 3


def test_explain_names_the_other_nvrtc(node, op):
    states(node, op, OPKILN_NVRTC=nvrtc("12.9"))
    report = node.opkiln("explain", op, "--arch", "9.0", status=1).stdout
    assert "NVRTC 13." in report and ", was NVRTC 12." in report


def test_a_handle_builds_later_kernels_from_what_it_loaded(kiln, op, driver):
    loaded = kiln.load(op)
    driver.add_source(shutil.copytree(op, kiln.node.folder / "as loaded"))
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
        #ifdef __CUDACC_RTC__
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
    ("source", "words"),
    [
        ("struct S { int a; };\n__global__ void k(S config) {}", ["kernel k", "'config'", "'S'"]),
        ("\n__global__ void k(index_t n) {}", ["k.cu:2:", "index_t"]),
        ("static __global__ void k() {}", ["k.cu:1", "static"]),
        ("__global__ void k(int) {}\n__global__ void k(float) {}", ["k is overloaded"]),
    ],
)
def test_what_cannot_be_launched_is_refused_at_load(kiln, source, words):
    message = kiln.error("k.cu", source=source)
    assert all(word in message for word in words), message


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
