"""`pip install` from source and from the wheel, each into a new environment."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy
import pytest
from support import toolchains
from support.node import Node

ROOT = Path(__file__).parents[2]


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


@pytest.fixture(scope="session")
def wheel():
    subprocess.run([ROOT / "packaging/wheel.sh"], check=True)
    (path,) = ROOT.glob("dist/opkiln-*.whl")
    return path


def test_pip_install_from_the_checkout(node, main_job):
    environment = new_environment(node.folder / "env")
    # With the compiler and the cache that built the tree, this compiles nothing anew.
    script = 'source packaging/setup.sh && "$@" $(pip_reusing_build build-pip)'
    shutil.rmtree(ROOT / "build-pip", ignore_errors=True)
    node.run("bash", "-c", script, "-", *pip_install(environment, "."), cwd=ROOT)
    shutil.rmtree(ROOT / "build-pip")
    check_installation(environment, node, main_job)


def test_a_missing_build_dependency_names_the_packages(node):
    options = ["-GNinja", "-DCMAKE_DISABLE_FIND_PACKAGE_SQLite3=ON"]
    message = node.run("cmake", "-S", ROOT, "-B", "build", *options, status=1).stderr
    assert "needs SQLite3" in message
    assert "apt-get install" in message
    assert "libsqlite3-dev" in message


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_pip_install_from_git_with_the_default_compiler(node, main_job):
    environment = new_environment(node.folder / "env")
    node.run(*pip_install(environment, f"git+file://{ROOT}"))
    check_installation(environment, node, main_job)


@pytest.mark.slow
def test_the_wheel_is_small_and_complete(wheel, node, main_job):
    assert "-cp38-abi3-manylinux_" in wheel.name
    assert wheel.stat().st_size < 55e6
    with zipfile.ZipFile(wheel) as archive:
        licences = [Path(name).name for name in archive.namelist() if "/licenses/" in name]
    assert {"LICENSE", "NOTICE"} <= set(licences)
    assert any(name.startswith("libcurl") for name in licences)
    environment = new_environment(node.folder / "env")
    node.run(*pip_install(environment, "--no-index", wheel))
    check_installation(environment, node, main_job)


@pytest.mark.slow
def test_the_gpu_tests_do_not_pass_without_a_gpu(wheel, node):
    command = [sys.executable, ROOT / "tests/gpu/run", "--wheel", wheel]
    assert "need a GPU" in node.run(*command, status=1, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="making a Debian root needs root")
def test_the_wheel_in_a_bare_debian_root_as_an_ordinary_user(wheel, tmp_path, main_job):
    host, root = Node(tmp_path), tmp_path / "root"
    host.run("bash", "-c", "source packaging/setup.sh && install_apt <(echo mmdebstrap)", cwd=ROOT)
    apt = Path("/etc/apt")
    sources = [*apt.glob("sources.list"), *apt.glob("sources.list.d/debian.sources")]
    options = ["--variant=essential", "--include=python3-numpy", "--skip=check/signed-by"]
    host.run("mmdebstrap", *options, "", root, *sources)
    for absent in ("bin/cc", "bin/ld", "bin/g++", "lib/*/libLLVM*", "lib/*/libcurl*"):
        assert not list((root / "usr").glob(absent))
    host.run(sys.executable, "-m", "pip", "install", "-q", "--no-index", "-t", root / "opt", wheel)

    # The daemon goes with the process namespace.
    contained = ["unshare", "--pid", "--fork", f"--mount-proc={root}/proc"]
    as_nobody = ["chroot", "--userspec=65534:65534", root, "env", "-i", "PYTHONPATH=/opt"]
    result = host.run(*contained, *as_nobody, "/usr/bin/python3", "-c", main_job)
    assert result.stdout.startswith("/opt/opkiln/")
