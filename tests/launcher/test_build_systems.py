"""What `opkiln run` puts in front of the compilers that a build finds."""

import shutil
import sys
from pathlib import Path

import pytest
from support import toolchains

PROJECT = {
    "PKG-INFO": "Metadata-Version: 2.1\nName: sample\nVersion: 1\n",
    "one.c": "int one(void) { return 1; }\n",
    "two.cpp": '#include "two.h"\nextern "C" int one();\nint main() { return one() + TWO; }\n',
    "two.h": "#define TWO 2\n",
    "Makefile": "program: one.o two.o\n\t$(CXX) $^ -o $@\n",
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(sample C CXX)
        include_directories(${PROJECT_SOURCE_DIR})
        add_executable(program one.c two.cpp)
    """,
}


def write_project(builder, name):
    for file, text in PROJECT.items():
        builder.write(f"{name}/{file}", text)
    return builder.folder / name


@pytest.mark.parametrize(
    "variables", [{}, {"CXX": shutil.which("g++") + " -O1"}, {"CXX": "ccache g++"}]
)
def test_make(builder, variables):
    for name in ("a", "b"):
        builder.under_run("make", cwd=write_project(builder, name), **variables)
        builder.run(f"{name}/program", status=3)
    assert builder.counts() == (2, 2)


def test_cmake_also_after_the_run_has_ended(builder):
    compiles = []
    for name in ("a", "b"):
        project = write_project(builder, f"pip-req-build-{name}")
        builder.under_run("cmake", "-GNinja", "-DCMAKE_BUILD_TYPE=Debug", "-Bbuild", cwd=project)
        before = builder.counts()[0]
        builder.run("ninja", cwd=project / "build")
        builder.run(project / "build/program", status=3)
        compiles.append(builder.counts()[0] - before)
    assert compiles == [2, 0]
    # The depfile of the hit names this folder's header.
    assert "no work" in builder.run("ninja", cwd=project / "build").stdout
    builder.write("pip-req-build-b/two.h", "#define TWO 4\n")
    builder.run("ninja", cwd=project / "build")
    builder.run(project / "build/program", status=5)


def test_a_load_has_the_same_key_under_run(builder):
    builder.write("op.cpp", '#include <vector>\nextern "C" int one() { return 1; }\n')
    code = "import opkiln; assert opkiln.load_op('op.cpp').one() == 1"
    builder.python(code, CXX=shutil.which("g++"))
    builder.under_run(sys.executable, "-c", code, CXX=shutil.which("g++"))
    assert builder.counts() == (1, 1)


def test_runs_nest(builder):
    builder.write("one.c", PROJECT["one.c"])
    inner = [Path(sys.executable).with_name("opkiln"), "run", "--", "sh", "-c"]
    path = builder.under_run(*inner, "$CC -c one.c && echo $PATH", CC=shutil.which("gcc")).stdout
    assert path.count("/opkiln/launchers/") == 1
    assert builder.counts() == (1, 0)


def test_a_node_without_the_launchers_gets_its_variables_back(builder):
    script = 'rm -r "${CUDA_HOME%/*}"; "$0" -c "import os; print(os.environ[\'CUDA_HOME\'])"'
    home = toolchains.nvcc().parents[1]
    assert (
        builder.under_run("sh", "-c", script, sys.executable, CUDA_HOME=home).stdout == f"{home}\n"
    )


@pytest.mark.parametrize("found", ['"$CUDA_HOME/bin/nvcc"', '"$(command -v nvcc)"'])
def test_a_build_may_resolve_the_path_of_nvcc(node, found):
    node.write("k.cu", "__global__ void k() {}")
    script = f"""nvcc=$(realpath {found})
        test -f "${{nvcc%/bin/nvcc}}/include/cuda_runtime.h"
        "$nvcc" -V && "$nvcc" -c k.cu -o k.o"""
    done = node.opkiln("run", "--", "sh", "-ec", script, OPKILN_NVCC=toolchains.nvcc())
    assert "release" in done.stdout and node.stats()["compiles"] == 1
