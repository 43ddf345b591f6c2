"""`pip install` from source, into a new environment."""

import json
import shutil
import sys
import venv
from pathlib import Path

import numpy
import pytest
from support import toolchains
from support.toolchains import ROOT


def new_environment(folder):
    """Has NumPy, and no other package."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return folder


def pip_install(environment, *arguments):
    command = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "-q"]
    return [*command, *arguments]


def check_installation(environment, node, main_job):
    command = environment / "bin/opkiln"
    try:
        assert node.run(environment / "bin/python", "-c", main_job).stdout.startswith(
            str(environment)
        )
        kernel = node.write(
            "k.cu", "#include <stdint.h>\n__global__ void k(int32_t* x) { *x = 1; }"
        )
        node.run(command, "prewarm", kernel, "--arch", "8.0", OPKILN_NVRTC=toolchains.nvrtc("11.8"))
        assert json.loads(node.run(command, "doctor", "--json").stdout)["problems"] == []
    finally:
        node.run(command, "daemon", "stop")


def test_pip_install_from_the_checkout(node, main_job):
    environment = new_environment(node.folder / "env")
    # With the compiler and the cache that built the tree, this compiles nothing anew.
    script = 'source packaging/setup.sh && "$@" $(pip_reusing_build build-pip)'
    shutil.rmtree(ROOT / "build-pip", ignore_errors=True)
    node.run("bash", "-c", script, "-", *pip_install(environment, "."), cwd=ROOT)
    shutil.rmtree(ROOT / "build-pip")
    check_installation(environment, node, main_job)


@pytest.mark.parametrize(
    ("option", "missing"),
    [
        ("OPKILN_ANY_COMPILER=OFF", "a C++ compiler"),
        ("CMAKE_DISABLE_FIND_PACKAGE_SQLite3=ON", "SQLite3"),
        ("OPKILN_LLVM_ROOT=/nowhere", "LLVM"),
    ],
)
def test_a_missing_build_dependency_names_the_packages(node, option, missing):
    configure = ["cmake", "-S", ROOT, "-B", "build", "-GNinja", f"-D{option}"]
    message = node.run(*configure, status=1, CXX=None).stderr
    assert f"needs {missing}" in message
    assert "apt-get install" in message
    assert "libsqlite3-dev" in message


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_pip_install_from_git_with_the_default_compiler(node, main_job):
    environment = new_environment(node.folder / "env")
    node.run(*pip_install(environment, f"git+file://{ROOT}"))
    check_installation(environment, node, main_job)
