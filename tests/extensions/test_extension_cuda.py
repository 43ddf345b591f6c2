"""CUDA sources, with NVIDIA's real nvcc."""

import pytest
from support import toolchains
from support.extensions import Project

KERNEL = """
#include <c10/base.h>
#include "value.h"
__global__ void fill(int* x) { *x = VALUE; }
extern "C" int answer() { return base() + VALUE; }
"""
AMPERE, HOPPER = (f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90))


def options(*architectures):
    return {
        "cuda_cflags": ["--compiler-options", "-fPIC", *architectures],
        "ldflags": ["-lcudart", f"-Wl,-rpath,{toolchains.nvcc().parents[1]}/lib"],
        "cuda_home": toolchains.nvcc().parents[1],
    }


def fill(project):
    project.write("kernel.cu", KERNEL)
    project.write("value.h", "#define VALUE 1\n")
    return project


def test_keys_of_a_cuda_source(node):
    project = fill(Project(node, "a b,$(touch x)"))
    assert project.answer("kernel.cu", **options(AMPERE, HOPPER)) == 41
    assert project.built() == ["ext", "ext kernel.cu"]

    other = fill(Project(node, "other"))
    assert other.answer("kernel.cu", **options("-gencode", HOPPER[9:], AMPERE)) == 41
    no_toolkit = {**options(AMPERE, HOPPER), "cuda_home": "", "nvcc": "/nowhere/nvcc"}
    assert other.answer("kernel.cu", **no_toolkit) == 41
    assert other.built() == []

    assert "sm_90" in other.error("kernel.cu", **options(AMPERE), env={"OPKILN_NO_COMPILE": 1})
    other.write("value.h", "#define VALUE 2\n")
    assert "no nvcc was found" in other.error("kernel.cu", **no_toolkit)
    assert other.answer("kernel.cu", **options(AMPERE, HOPPER)) == 42


def test_errors_name_the_real_file(project):
    fill(project).write("value.h", "#error not yet\n")
    assert f"{project.folder}/value.h:1" in project.error("kernel.cu", **options(AMPERE))


@pytest.mark.slow
def test_torchs_headers_under_nvcc(node):
    node.python(
        """
        import opkiln.torch, torch
        cuda = '''
        __global__ void fill(float* x) { *x = 1; }
        int64_t count(torch::Tensor x) { return x.numel(); }'''
        module = opkiln.torch.load_inline(
            "heavy", "int64_t count(torch::Tensor x);", cuda, functions="count"
        )
        assert module.count(torch.ones(3)) == 3
        """,
        CUDA_HOME=toolchains.nvcc().parents[1],
        TORCH_CUDA_ARCH_LIST="9.0",
    )


def old_toolkit(node):
    """It answers as CUDA 12's nvcc does, and fails if it is ever asked to compile."""
    script = """\
        #!/bin/sh
        case $1 in
          --version) echo "Cuda compilation tools, release 12.4, V12.4.1" ;;
          --list-gpu-arch) echo compute_80 ;;
          *) exit 1 ;;
        esac
        """
    node.write("old/bin/nvcc", script).chmod(0o755)
    node.write("old/include/cuda_runtime.h", "#error the wrong toolkit's header\n")
    return node.folder / "old"


def test_an_nvcc_of_torchs_major_version_is_taken_whatever_cuda_home_says(node):
    project = fill(Project(node))
    project.write("torch/version.py", "__version__ = '2.9.0'\ncuda: Optional[str] = '13.0'\n")
    elsewhere = {"CUDA_PATH": toolchains.nvcc().parents[1]}
    wrong = {**options(AMPERE), "cuda_home": old_toolkit(node)}
    assert project.answer("kernel.cu", **wrong, env=elsewhere) == 41


def test_another_major_version_is_used_with_a_warning(node):
    project = fill(Project(node))
    project.write("torch/version.py", "__version__ = '9.0.0'\ncuda: Optional[str] = '19.0'\n")
    said = node.run(*project.command("kernel.cu", **options(AMPERE))).stderr
    assert "torch is for CUDA 19.0" in said and "opkiln toolkit install" in said


def test_a_refused_target_and_an_old_standard_are_mended(node):
    project = fill(Project(node))
    project.write("torch/include/ATen/ATen.h", "#if __cplusplus < 202002L\n#error old\n#endif\n")
    project.write("value.h", "#include <ATen/ATen.h>\n#define VALUE 1\n")
    megatrons = options("-std=c++17", "-gencode", "arch=compute_70,code=sm_70", AMPERE)
    result = node.run(*project.command("kernel.cu", **megatrons))
    assert result.stdout == "41\n"
    assert result.stderr.count("leaving out sm_70") == result.stderr.count("needs C++20") == 1


def test_file_macro_holds_the_whole_path_and_no_shell_reads_it(node):
    project = Project(node, "a b,$(touch x)")
    project.write("forced.h", "#define ONE 1\n")
    kernel = project.write("kernel.cu", 'extern "C" int answer() { return sizeof __FILE__ - ONE; }')
    flags = options(AMPERE, "-include", "forced.h")
    assert project.answer("kernel.cu", **flags) == len(str(kernel))
