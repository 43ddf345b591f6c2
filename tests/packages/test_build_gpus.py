"""A build sees the GPUs that it is for, whatever this machine has."""

import functools
import json
import sys

import pytest
from opkiln._packages.library import Library
from support import driver, toolchains
from support.node import COMMAND
from support.user import User

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

# As much of torch.cuda as a machine without a driver shows.
NO_DRIVER = """
import torch._C
def is_available(): return False
def device_count(): return 0
def get_device_properties(device=None): torch._C._cuda_init()
def get_device_name(device=None): return get_device_properties(device).name
def is_bf16_supported(): return False
def synchronize(): torch._C._cuda_init()
def get_device_capability(device=None):
    return get_device_properties(device).major, get_device_properties(device).minor
"""
KERNEL = {"k.cu": "__global__ void k() {}"}
CUDA = """
import os, subprocess, sys
sources, flags = ["k.cu"], []
link = [f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart_static", "-lstdc++"]
def keep(value): open(f"{name}/seen.py", "w").write(repr(value))
"""
BY_FIRST = CUDA + 'flags = ["-arch=sm_%d%d" % torch.cuda.get_device_capability()]\n'
CMAKE = """
def before():
    subprocess.run(["cmake", "-S.", "-Bout"], check=True)
    subprocess.run(["cmake", "--build", "out"], check=True)
sources, link = ["lib.c"], [*link, "-Wl,--whole-archive", "out/libk.a", "-Wl,--no-whole-archive"]
link, flags = [*link[3:], *link[:3]], []
"""
PROJECT = """
cmake_minimum_required(VERSION 3.18)
{}
project(k LANGUAGES CUDA)
{}
add_library(k STATIC k.cu)
set_target_properties(k PROPERTIES POSITION_INDEPENDENT_CODE ON)
"""


@pytest.fixture
def builder(make_venv):
    venv = make_venv(cuda="13.0")
    venv.env.update(OPKILN_NVCC=str(toolchains.nvcc()), CUDA_VISIBLE_DEVICES="")
    files = {
        "__init__.py": (venv.site / "torch/__init__.py").read_text() + "import torch.cuda\n",
        "version.py": (venv.site / "torch/version.py").read_text() + "__all__ = ['release']\n",
        "_C.py": "def _cuda_init(): raise RuntimeError('Found no NVIDIA driver')",
        "cuda.py": NO_DRIVER,
    }
    for name, text in files.items():
        (venv.site / "torch" / name).unlink(missing_ok=True)
        (venv.site / "torch" / name).write_text(text)
    return venv


def seen(venv, name):
    return (venv.site / name / "seen.py").read_text()


def targets(venv, name):
    return Library(venv.site / name / "lib.so").targets()


def test_real_torch_answers_for_the_targets(tmp_path):
    user = User(tmp_path)
    user.write("gpus/simulated.json", "[80, 90]")
    code = """if True:
        import json, sys
        assert "torch" not in sys.modules
        import torch
        from torch.cuda import *
        from torch.utils.cpp_extension import _get_cuda_arch_flags
        flags = _get_cuda_arch_flags()
        answers = [is_available(), device_count(), get_device_capability(torch.device("cuda", 1))]
        answers += [get_device_properties(current_device()).major, get_device_name("cuda")]
        print(json.dumps([*answers, is_bf16_supported(), flags[0], flags[-1]]))
        torch.zeros(1, device="cuda")
    """
    variables = {"TORCH_CUDA_ARCH_LIST": None, "CUDA_VISIBLE_DEVICES": ""}
    variables.update(_OPKILN_GPU_FOLDER=tmp_path / "gpus", _OPKILN_INSTALLING="1")
    done = user.run(COMMAND, "run", "--", sys.executable, "-c", code, status=1, **variables)
    flags = [f"-gencode=arch=compute_{it},code=sm_{it}" for it in (80, 90)]
    assert json.loads(done.stdout) == [True, 2, [9, 0], 8, "NVIDIA A100", True, *flags]
    assert "needs a real GPU" in done.stderr.splitlines()[-1]
    assert (tmp_path / "gpus/asked").read_text().split() == ["1", "0", "current"]


@pytest.mark.parametrize("command", [slow("install"), "run -- uv pip install"])
def test_scripts_and_their_pythons_see_the_list_and_its_gpus(builder, index, command):
    asks = """
cuda = torch.cuda
code = "import torch; print(torch.cuda.device_count())"
child = subprocess.check_output([sys.executable, "-c", code])
each = [cuda.get_device_capability(it) for it in range(cuda.device_count())]
keep([os.environ["TORCH_CUDA_ARCH_LIST"], cuda.is_available(), int(child), *each])
"""
    index.sdist("asks", setup=CUDA + asks, files=KERNEL)
    words = [builder.env["UV"] if it == "uv" else it for it in command.split()]
    done = builder.own(*words, "asks", TORCH_CUDA_ARCH_LIST='"sm_90, 6.1 80+ptx;"')
    assert seen(builder, "asks") == "['8.0+PTX;9.0', True, 2, (8, 0), (9, 0)]"
    assert {"sm_80", "sm_90"} <= targets(builder, "asks")
    assert done.stderr.count("leaving out the GPUs 6.1") == 1
    assert builder.value("torch.cuda.is_available()") == "False"
    assert "would be taken from" in builder.own("explain", "asks", "--arch", "9.0").stdout


def test_a_wheel_that_chose_by_the_first_gpu_serves_only_where_that_is_first(builder, index):
    index.sdist("first", setup=BY_FIRST, files=KERNEL)
    assert "one GPU, here 8.0" in builder.own("install", "first", "--arch", "9.0;8.0").stderr
    assert targets(builder, "first") == {"sm_80", "compute_80", "sm_90"}
    for arch in ("8.0", "8.0;9.0"):
        assert "would be taken from" in builder.own("explain", "first", "--arch", arch).stdout
    for arch in ("8.6", "9.0"):
        done = builder.own("explain", "first", "--arch", arch, status=1)
        assert "it was fitted to another GPU" in done.stdout


@pytest.mark.slow
def test_code_for_the_first_gpu_alone_is_refused_for_several(builder, index):
    specific = 'flags = ["-gencode=arch=compute_{0}a,code=sm_{0}a".format(flags[0][9:])]'
    index.sdist("first", setup=BY_FIRST + specific, files=KERNEL)
    said = builder.own("install", "first", "--arch", "9.0;10.0", status=1).stderr
    assert "does not run on 10.0. Build it for one at a time with --arch" in said
    builder.own("install", "first", "--arch", "10.0")
    assert targets(builder, "first") == {"sm_100a"}


@pytest.mark.parametrize(
    "options, listed, simulated",
    [
        slow([], None, False),
        ([], "8.0;8.6", False),
        slow([], "9.0", True),
        (["--arch=8.0;8.6"], None, True),
    ],
)
def test_a_card_answers_for_itself_unless_others_are_named(
    builder, index, options, listed, simulated
):
    index.sdist("asks", setup=CUDA + "keep(torch.cuda.is_available()); sources = []", files=KERNEL)
    card = {**driver.environment(gpus="8.6"), "CUDA_VISIBLE_DEVICES": None}
    builder.own("install", "asks", *options, TORCH_CUDA_ARCH_LIST=listed, **card)
    assert seen(builder, "asks") == str(simulated)  # This torch finds no card by itself.


def test_a_script_that_uses_a_gpu_if_there_is_one_sees_none(builder, index):
    uses = "if torch.cuda.is_available(): torch.cuda.synchronize()"
    index.sdist("may", setup=CUDA + uses, files=KERNEL)
    builder.own("install", "may", "--arch", "9.0")
    assert "sm_90" in targets(builder, "may")
    index.sdist("must", setup=CUDA + "torch.cuda.synchronize()", files=KERNEL)
    said = builder.own("install", "must", "--arch", "9.0", status=1).stderr
    assert "must needs a real GPU" in said and "on a machine that has your GPU" in said


BOTH = "sm_80 compute_80 sm_90 compute_90"
NATIVE = "set(CMAKE_CUDA_ARCHITECTURES native)"
SPECIFIC = 'string(REPLACE "0-" "0a-" CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})'
NOT_TAKEN = "if(NO)\nset(CMAKE_CUDA_ARCHITECTURES 75)\nendif()"


@pytest.mark.parametrize(
    "before, after, arch, built",
    [
        ("", "", "8.0;9.0", BOTH),
        (NATIVE, SPECIFIC, "12.0", "sm_120a"),
        slow(NATIVE, "", "9.0", "sm_90 compute_90"),
        slow("set(CMAKE_CUDA_ARCHITECTURES 90a-real)", "", "9.0", "sm_90a"),
        slow("", NOT_TAKEN, "8.0;9.0", BOTH),
    ],
    ids=["open", "native-made-specific", "native", "own-list", "nvccs-default"],
)
def test_cmake_builds_for_the_gpus(builder, index, before, after, arch, built):
    files = {**KERNEL, "CMakeLists.txt": PROJECT.format(before, after), "lib.c": "int x;"}
    index.sdist("made", setup=CUDA + CMAKE, files=files)
    assert "not cached" not in builder.own("install", "made", "--arch", arch).stderr
    assert targets(builder, "made") == set(built.split())
