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
