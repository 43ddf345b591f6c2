"""Builds in a view of the toolkit, which has torch's NCCL, are cached like any others."""

import json

import pytest
from support.lazy_packages import system_cuda

SETUP = """
import os
sources = ["a.cu", "b.cu"]
link = [f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart_static", "-lstdc++"]
flags = [f"-I{torch.__path__[0]}/include", "-arch=sm_90"]
"""
KERNEL = """
#include <nccl.h>
__global__ void store_{0}(int* x) {{ *x = 1; }}
extern "C" int nccl_{0}() {{ return NCCL_OF_TORCH; }}
"""


@pytest.mark.extended
def test_objects_serve_another_environment_with_the_same_nccl(make_venv, index):
    index.sdist("scan", setup=SETUP, files={f"{it}.cu": KERNEL.format(it) for it in "ab"})
    first, second = make_venv(cuda=system_cuda()), make_venv(cuda=system_cuda())
    for venv in (first, second):
        venv.write(venv.site / "nvidia/nccl/include/nccl.h", "#define NCCL_OF_TORCH 7\n")
        venv.env.update(OPKILN_CACHE_DIR=first.store, MAX_JOBS="1", TORCH_CUDA_ARCH_LIST="9.0")
    # As in images whose /usr/local has links into the toolkit, and a script for nvcc.
    listed = json.loads(first.own("toolkit", "ls", "--json").stdout)["toolkits"]
    (home,) = (it["path"] for it in listed if it["chosen"])
    first.script("local/bin/nvcc", f'exec {home}/bin/nvcc "$@"')
    for name in ("include", "lib64"):
        (first.folder / "local" / name).symlink_to(f"{home}/{name}")
    first.env["PATH"] = f"{first.folder}/local/bin:{first.env['PATH']}"
    said = first.own("install", "-v", "scan").stderr
    assert "b.cu is part of a_and_1_more.cu" in said and "not cached" not in said, said
    # With another variable, the wheel does not serve.
    said = second.own("install", "scan", CMAKE_UNUSED="1", OPKILN_NO_COMPILE="1").stderr
    assert "scan 1.0 is from" not in said
    assert second.value("scan.lib.nccl_a(), scan.lib.nccl_b()") == "7 7"


@pytest.mark.extended
def test_a_new_torch_keeps_the_nccl_of_the_last(make_venv, index, tool):
    venv = make_venv(tool, cuda=system_cuda())
    header = {"nvidia/nccl/include/nccl.h": "#define NCCL_OF_TORCH 7\n"}
    venv.plain(index.wheel("nvidia_nccl", "1.0", header))
    index.torch(2, system_cuda(), needs=["nvidia_nccl"])
    index.sdist("scan", setup=SETUP, files={f"{it}.cu": KERNEL.format(it) for it in "ab"})
    venv.own("install", "scan", "torch==2.0", "--arch=9.0")
    assert venv.value("scan.lib.nccl_a(), scan.torch.release") == "7 2"
