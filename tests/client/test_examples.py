import shlex
import sys
from pathlib import Path

import numpy as np
import opkiln
import pytest
from support.devices import SimulatedGpu, assert_close, rounded

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
ADAM_STEP = "0.900 2.100 2.900 4.100\n"


@pytest.fixture(scope="module")
def prefix(shared_node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed here")
    shared_node.run("cmake", "--install", ROOT / "build", "--prefix", folder)
    yield folder
    shared_node.run(folder / "bin/opkiln", "daemon", "stop", status=None)


def test_cpu_op(shared_node):
    lines = shared_node.run(sys.executable, EXAMPLES / "cpu_op/main.py").stdout.splitlines()
    assert lines[:2] == ["smoothed: [0.5, 0.75, 0.875, 0.9375]", "above 0.8: 4"]
    assert "'values' must have dtype float32" in lines[2]


def test_cuda_autograd_kernels(driver):
    source = EXAMPLES / "cuda_autograd/swiglu.cu"
    op, gpu = opkiln.load_op(source), SimulatedGpu(driver)
    grad, gate, up = rounded(np.random.default_rng(0).normal(size=(3, 300)), "float32")
    out, gate_grad, up_grad = (gpu.empty(300) for _ in range(3))
    inputs = [gpu.tensor(values) for values in (grad, gate, up)]
    op["forward<float>"][2, 256](*inputs[1:], out, 300)
    op["backward<float>"][2, 256](*inputs, gate_grad, up_grad, 300)

    def silu(x):
        return x / (1 + np.exp(-x))

    slope = silu(gate + 1e-20j).imag / 1e-20
    assert_close(gpu.read(out), silu(gate) * up, "float32")
    assert_close(gpu.read(up_grad), silu(gate) * grad, "float32")
    assert_close(gpu.read(gate_grad), slope * up * grad, "float32", scale=np.abs(up * grad))


def test_c_program_with_cmake(shared_node, prefix, tmp_path):
    source = EXAMPLES / "c_program"
    shared_node.run(
        "cmake", "-GNinja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    shared_node.run("cmake", "--build", tmp_path)
    assert shared_node.run(tmp_path / "adam_step").stdout == ADAM_STEP


def test_c_program_with_pkg_config(shared_node, prefix, tmp_path):
    query = ["pkg-config", "--cflags", "--libs", "opkiln"]
    flags = shlex.split(shared_node.run(*query, PKG_CONFIG_PATH=prefix / "lib/pkgconfig").stdout)
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    shared_node.run("gcc", *strict, EXAMPLES / "c_program/main.c", *flags, "-o", tmp_path / "step")
    assert shared_node.run(tmp_path / "step", LD_LIBRARY_PATH=prefix / "lib").stdout == ADAM_STEP
