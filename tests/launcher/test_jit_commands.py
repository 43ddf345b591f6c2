"""Commands like those of the JITs, whose folders must make no difference."""

import pytest
from support import toolchains

KERNEL = '#include <step.h>\nextern "C" __global__ void add(float* x) { *x += STEP; }\n'


def build_image(node, name, mode, *flags, step=1):
    """As DeepGEMM and TileLang do, in a new folder each time."""
    source = node.write(f"tmp/{name}/kernel.cu", KERNEL)
    headers = node.write(f"{name}/step.h", f"#define STEP {step}").parent
    command = [toolchains.nvcc(), source, mode, "-arch=sm_90a", f"-I{headers}", *flags]
    node.opkiln("cc", *command, "-o", source.with_suffix(""), TMPDIR=node.folder / "tmp")
    return source.with_suffix("").read_bytes()


@pytest.mark.parametrize("mode", ["-cubin", "--ptx", "-fatbin"])
def test_device_code_from_a_temporary_folder_is_compiled_once(node, mode):
    first = build_image(node, "first", mode)
    assert build_image(node, "second", mode) == first
    assert build_image(node, "third", mode, step=2) != first
    assert node.stats()["jits"]["nvcc"]["compiles"] == 2


def test_the_code_is_that_of_the_bare_compiler(node):
    ours = build_image(node, "first", "-ptx")
    node.run(toolchains.nvcc(), "tmp/first/kernel.cu", "-ptx", "-arch=sm_90a", "-Ifirst")
    assert (node.folder / "kernel.ptx").read_bytes() == ours


def test_the_kind_of_image_is_part_of_the_key(node):
    assert build_image(node, "first", "-cubin").startswith(b"\x7fELF")
    assert b".entry add" in build_image(node, "second", "-ptx")


def test_line_tables_name_their_own_folder(node):
    for name in ("first", "second"):
        assert f"tmp/{name}".encode() in build_image(node, name, "-ptx", "-lineinfo")


def test_deepgemms_own_spellings(node):
    for name in ("first", "second"):
        source = node.write(f"{name}/tmp/kernel.cu", KERNEL)
        headers = node.write(f"{name}/deep_gemm/include/step.h", "#define STEP 1").parent
        command = [source, "--cubin", "--output-file", source.with_suffix(".cubin")]
        command += ["-std=c++20", "--gpu-architecture=sm_90a"]
        command += ["--ptxas-options=--register-usage-level=10"]
        command += ["--diag-suppress=39,161", "--compiler-options=-fconcepts,-Wno-abi"]
        node.opkiln("cc", toolchains.nvcc(), *command, "--include-path", headers, TMPDIR="/var/tmp")
    assert node.stats()["jits"]["deepgemm"]["hits"] == 1


def build_as_sglang_does(node, name, factor):
    """Its generated source includes an installed one by its whole path."""
    installed = node.write(f"{name}/site-packages/kernels/scale.h", '#include "factor.h"\n')
    node.write(installed.with_name("factor.h"), f"int main() {{ return {factor}; }}\n")
    folder = node.write(f"{name}/jit/main.cpp", f'#include "{installed}"\n').parent
    command = ["c++", "-MD", "-MF", "main.d", "-c", "main.cpp", "-o", "main.o"]
    node.opkiln("cc", *command, cwd=folder, SGLANG_JIT_CACHE_DIR=folder)
    assert str(installed) in (folder / "main.d").read_text()
    node.run("c++", "main.o", cwd=folder)
    return node.run(folder / "a.out", status=None).returncode


def test_a_header_that_is_included_by_its_whole_path_is_checked_in_this_environment(node):
    assert [build_as_sglang_does(node, f"venv{n}", it) for n, it in enumerate([3, 3, 4])] == [
        3,
        3,
        4,
    ]
    counts = node.stats()["jits"]["sglang"]
    assert (counts["hits"], counts["compiles"]) == (1, 2)


def test_an_installed_packages_source_is_compiled_once_for_two_environments(node):
    for name in ("first", "second"):
        source = node.write(f"{name}/site-packages/kernels/a.cpp", "auto* file = __FILE__;")
        node.opkiln("cc", "c++", "-c", source, "-o", f"{name}.o")
    assert node.stats()["compiles"] == 1
    assert b"first" not in (node.folder / "second.o").read_bytes()


def test_a_command_that_cannot_be_cached_is_explained(node):
    folder = node.write("jit/a.cpp", "").parent
    command = ["c++", "-fstack-usage", "-c", "a.cpp", "-o", "a.o"]
    node.opkiln("cc", *command, cwd=folder, TVM_FFI_CACHE_DIR=folder)
    said = node.opkiln("explain", "--jits", status=1).stdout
    assert "a command of tvm-ffi cannot be cached: it has the option -fstack-usage" in said
