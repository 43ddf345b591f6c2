"""The fragments in the manual of 0.1.0, given the names and files that they take for granted."""

import numpy as np
import opkiln
import pytest
import torch
from support import toolchains
from support.pages import ROOT, follow, unnamed

KERNELS = """
    __global__ void saxpy(const float* x, float* y, int n, float a) {
      if (threadIdx.x < n && blockIdx.x == 0) y[threadIdx.x] += a * x[threadIdx.x];
    }
    template <class T, int N>
    __global__ void fill(T* x) { if (blockIdx.x == 0) x[threadIdx.x] = N; }
    __global__ void reduce(float* x) { if (blockIdx.x == 0) x[threadIdx.x] += 1; }
    __global__ void tiled(float* x) { if (blockIdx.x == 0) x[threadIdx.x] *= 2; }
"""
BINDINGS = """
    #include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "my_ops"};
    PyMODINIT_FUNC PyInit_my_ops() { return PyModule_Create(&definition); }
"""
AROUND_THE_CPP_CLIENT = """
    #include <opkiln/opkiln.hpp>
    void use(size_t n, float* device_pointer, long rows, long columns,
             void* stream, unsigned blocks) {
"""


def test_kernel_launches(cuda_device, node, monkeypatch, marked_samples):
    first, variables, launches = unnamed(marked_samples)
    monkeypatch.chdir(node.folder)
    sources = {"saxpy.cu": KERNELS, "kernels.cu": KERNELS, "count.cu": variables.split('"""')[1]}
    for name, text in sources.items():
        node.write(name, text)
    x, y = cuda_device.tensor(np.ones(4)), cuda_device.zeros(4)
    names = {"y": y, "n": 4, "grid": 2, "block": 4, "shared_bytes": 0, "stream": 0}
    on_the_cpu = first[: first.index('\n\nop = opkiln.load_op("saxpy.cu")')]
    exec(on_the_cpu, names)
    assert names["x"].tolist() == [2] * 4
    names["x"] = x  # That manual said "on CUDA tensors" here.
    exec(first[len(on_the_cpu) :], names)
    exec(launches, names)
    assert [*cuda_device.read(x), *cuda_device.read(y)] == [10] * 4 + [10] * 4
    exec(variables, names)
    assert names["op"].count.get() == 704


def test_torch_layers(place, marked_samples):
    training, plain, fused = unnamed(marked_samples)
    model = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Flatten(0))
    bias = model[0].bias.item()
    exec(training, {"model": model, "batches": torch.ones(1, 1, 4)})
    assert model[0].bias.item() == pytest.approx(bias * (1 - 3e-6) - 3e-4, abs=1e-7)

    x, hidden = torch.randn(2, 2, 3, 4096, device=place)
    scale, shift = torch.randn(2, 2, 4096, device=place)
    names = {"torch": torch, "model": model, "x": x, "scores": x, "hidden": hidden}
    names.update(weight=None, bias=None, scale=scale, shift=shift)
    exec(plain.replace('"cuda"', repr(place)), names)
    exact = x.double()
    torch.testing.assert_close(names["y"], torch.layer_norm(exact, [4096]).float())
    exec(fused, names)
    normal = exact / exact.square().mean(-1, keepdim=True).sqrt()
    torch.testing.assert_close(names["y"], (normal * (1 + scale[:, None]) + shift[:, None]).float())
    assert torch.equal(names["hidden"], x + hidden)


def test_built_in_ops(marked_samples):
    step, rows = unnamed(marked_samples)
    p, g, m, v = (torch.full([8], value) for value in (1.0, 3.0, 0.0, 0.0))
    names = {"opkiln": opkiln, "p": p, "g": g, "m": m, "v": v, "loss_scale": 2}
    exec(step, {**names, "p_bf16": p.bfloat16()})
    torch.testing.assert_close(p, torch.full([8], 0.999))

    names.update(zip(["x", "y", "dy", "dx", "saved"], torch.randn(5, 3, 8)))
    exec(rows, {**names, "mean": torch.zeros(3), "rstd": torch.ones(3)})
    torch.testing.assert_close(names["y"], names["x"].double().softmax(-1).float())


def test_extension_loads(shared_node, marked_samples):
    shared_node.write("bindings.cpp", BINDINGS)
    shared_node.write("kernels.cu", "__global__ void nothing() {}")
    (program,) = unnamed(marked_samples)
    program += "import torch; assert ops.twice(torch.ones(2)).tolist() == [2, 2]"
    tools = {"CUDA_HOME": toolchains.nvcc().parents[1], "TORCH_CUDA_ARCH_LIST": "8.0"}
    shared_node.python(program, TORCH_EXTENSIONS_DIR=shared_node.folder, **tools)


def test_the_manuals_extensions(shared_node, marked_samples):
    """Today's sample is here because the test above has just spent half a minute on its source."""
    follow(shared_node, marked_samples, TORCH_EXTENSIONS_DIR=shared_node.folder)


def test_the_cpp_client_compiles(node, marked_samples):
    (body,) = unnamed(marked_samples)
    source = node.write("client.cpp", f"{AROUND_THE_CPP_CLIENT}{body}}}")
    headers = [f"-I{ROOT}/{folder}/include" for folder in ("client", "kernels")]
    node.run("c++", "-std=c++17", "-fsyntax-only", *headers, source)


def test_settings_files(node, marked_samples):
    for text in unnamed(marked_samples):
        node.write("config/opkiln/config.toml", text)
        node.opkiln("gc")
    node.write("config/opkiln/config.toml", "mistyped = 1")
    node.opkiln("gc", status=1)


def test_op_toml_and_prewarm_list(node, marked_samples):
    manifest, prewarm_list = unnamed(marked_samples)
    node.write("my_op/op.toml", manifest)
    node.write("my_op/include/tile.h", 'extern "C" int tile() { return TILE; }')
    node.write("my_op/host.cpp", '#include "tile.h"')
    blur = "#include <opkiln/op.h>\ntemplate <class T, int size> __global__ void blur(T*) {}"
    node.write("my_op/kernels.cu", blur)
    built = node.opkiln("prewarm", "./my_op", "--arch=9.0").stdout
    assert built.count("blur<") == 4, built
    missing = node.opkiln("prewarm", "--check", "--file", node.write("l", prewarm_list), status=1)
    assert "missing: fused_optim" in missing.stdout + missing.stderr
