"""Failures that users have reported. Each script fails in that way, and passes under opkiln.

ColossalAI 0.1 and apex are in no package registry, so small packages stand in for them. These
reach their native modules as the originals do, and those modules are real, broken binaries.
"""

import sys
from pathlib import Path

import pytest
from support.frameworks import (
    COLOSSALAI,
    colossalai_path,
    deepspeed_environment,
    old_stack,
    search_path,
    unpacked,
)

HYBRID_ADAM = """
    import torch

    class HybridAdam(torch.optim.Optimizer):
        def __init__(self, params, lr, weight_decay, on_gpu):
            super().__init__(params, dict(lr=lr, weight_decay=weight_decay))
            try:
                import {cpu}
                import {fused}
            except ImportError:
                raise ImportError("Please install colossalai from source code to use HybridAdam")
            self.on_cpu = {cpu}.CPUAdamOptimizer(lr, 0.9, 0.999, 1e-8, weight_decay, True)
            self.on_gpu = on_gpu and {fused}.multi_tensor_adam
            self.steps = 0

        def step(self):
            self.steps += 1
            options, decay = (self.defaults["lr"], 0.9, 0.999, 1e-8), self.defaults["weight_decay"]
            for p in self.param_groups[0]["params"]:
                m, v = self.state[p].setdefault("moments", torch.zeros(2, *p.shape))
                if self.on_gpu:
                    lists = [[p.grad], [p.data], [m], [v]]
                    flag = torch.IntTensor([0])
                    self.on_gpu(65536, flag, lists, *options, self.steps, 1, 1, decay)
                else:
                    self.on_cpu.step(self.steps, *options, decay, True, p.data, p.grad, m, v, -1)
"""

APEX_NORM = """
    import importlib, torch

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shape, eps, *affine):
            forward = native.forward_affine if affine else native.forward
            y, *statistics = forward(x, shape, *affine, eps)
            ctx.arguments, ctx.is_affine = (*statistics, x, shape, *affine, eps), bool(affine)
            return y

        @staticmethod
        def backward(ctx, dy):
            if not ctx.is_affine:
                return native.backward(dy, *ctx.arguments), None, None
            dx, *rest = native.backward_affine(dy, *ctx.arguments)
            return dx, None, None, *rest

    class FusedLayerNorm(torch.nn.LayerNorm):
        def __init__(self, *arguments, **options):
            global native
            native = importlib.import_module("fused_layer_norm_cuda")
            super().__init__(*arguments, **options)

        def forward(self, x):
            return Norm.apply(x, self.normalized_shape, self.eps, *self.parameters())
"""

STALE_NORM = """
    #include <Python.h>
    static PyObject* forward(PyObject* self, PyObject* arguments) {
      return PyErr_Format(PyExc_RuntimeError,
                          "memory format option is only supported by strided tensors");
    }
    static PyMethodDef functions[] = {{"forward", forward, METH_VARARGS}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused_layer_norm_cuda", 0, -1, functions};
    PyMODINIT_FUNC PyInit_fused_layer_norm_cuda(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def apex_without_binaries(node):
    node.write("site/apex/__init__.py", "")
    node.write("site/apex/normalization/__init__.py", APEX_NORM)
    return node.folder / "site"


def replay_toolkit_mismatch(user, torch_cuda, **setting):
    error = user.fails("colossalai_builders.py", **setting)
    assert "No module named 'colossalai._C.cpu_adam'" in error
    assert "detected CUDA version (11.7) mismatches the version that was used" in error
    assert f"to compile PyTorch ({torch_cuda}" in error
    user.succeeds("colossalai_builders.py", **setting)


def test_colossalai_030_with_a_toolkit_that_is_not_torchs(user, toolkit):
    replay_toolkit_mismatch(user, "", PYTHONPATH=colossalai_path("0.3.0"), CUDA_HOME=toolkit)


@pytest.mark.parametrize(
    ("cpu", "fused"),
    [
        pytest.param("colossalai._C.cpu_optim", "colossalai._C.fused_optim", id="0.1.12"),
        pytest.param("cpu_adam", "colossal_C", id="0.1.10", marks=pytest.mark.slow),
    ],
)
def test_colossalai_01_with_binaries_for_another_torch(user, node, build_binary, cpu, fused):
    site = node.write("site/colossalai/__init__.py", "").parents[1]
    node.write("site/colossalai/hybrid_adam.py", HYBRID_ADAM.format(cpu=cpu, fused=fused))
    for module in (cpu, fused):
        build_binary(site.joinpath(*module.split(".")), needs="libtorch_cuda_cu.so")
    error = user.fails("colossalai_prebuilt.py", PYTHONPATH=site)
    assert "libtorch_cuda_cu.so: cannot open shared object file" in error
    assert "Please install colossalai from source code" in error
    user.succeeds("colossalai_prebuilt.py", PYTHONPATH=site)


def test_open_sora_without_apex(user):
    assert "Recovering T5LayerNorm needs apex's" in user.fails("open_sora.py", "record")
    user.succeeds("open_sora.py", "compare", apex=True)


def test_opendit_with_apex_for_another_torch(user, apex_without_binaries, build_binary):
    build_binary(apex_without_binaries / "fused_layer_norm_cuda", STALE_NORM)
    error = user.fails("opendit.py", PYTHONPATH=apex_without_binaries)
    assert "memory format option is only supported by strided tensors" in error
    user.succeeds("opendit.py", PYTHONPATH=apex_without_binaries)


def test_metaseq_needs_no_build_of_apex_or_megatron(user, node, apex_without_binaries):
    """Its assertion on dtypes is no such failure: that comes from its model, with any apex."""
    site = node.write("metaseq-site/metaseq/modules/megatron/__init__.py", "").parents[3]
    with_apex = search_path(site, apex_without_binaries)
    error = user.fails("metaseq_layers.py", PYTHONPATH=with_apex)
    assert "No module named 'fused_layer_norm_cuda'" in error
    user.succeeds("metaseq_layers.py", PYTHONPATH=with_apex)
    user.succeeds("metaseq_layers.py", apex=True, PYTHONPATH=site)


def test_current_deepspeed_trains_as_torch_does(user, tmp_path):
    user.succeeds("deepspeed_optimizers.py", **deepspeed_environment(tmp_path), CXX="/absent")
    assert not list(tmp_path.rglob("*.so"))


def test_a_failed_load_under_deepspeed_prints_one_error(node, tmp_path):
    code = """if True:
        import torch
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        p = torch.nn.Parameter(torch.ones(4))
        p.grad = torch.ones(4)
        DeepSpeedCPUAdam([p]).step()
    """
    variables = {**deepspeed_environment(tmp_path), "OPKILN_NO_COMPILE": 1}
    errors = node.opkiln("run", "--", sys.executable, "-c", code, status=1, **variables).stderr
    assert errors.count("Traceback") == 1
    assert errors.splitlines()[-1].startswith("opkiln.Error: cpu_adam")


def test_zero_engine_on_two_ranks(user, tmp_path):
    user.succeeds("deepspeed_zero.py", **deepspeed_environment(tmp_path))
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.slow
def test_current_colossalai_fails_alone(user):
    error = user.fails("colossalai_loaders.py", PYTHONPATH=colossalai_path(COLOSSALAI))
    assert "No usable kernel found for CPUAdamLoader" in error


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_colossalai_030_on_the_old_stack(user, toolkit):
    python, site = old_stack()
    path = search_path(unpacked("colossalai", "0.3.0"), site)
    replay_toolkit_mismatch(user, "10.2", python=python, PYTHONPATH=path, CUDA_HOME=toolkit)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_old_and_new_stacks_share_one_compile(node, toolkit):
    def use_every_op(python, site):
        scripts = Path(__file__).with_name("scripts")
        command = "run", "--apex", "--", python
        node.opkiln(
            *command, scripts / "colossalai_builders.py", PYTHONPATH=site, CUDA_HOME=toolkit
        )
        return node.opkiln(*command, scripts / "every_op.py", PYTHONPATH=site).stdout

    python, site = old_stack()
    assert use_every_op(python, search_path(unpacked("colossalai", "0.3.0"), site)).startswith(
        "1.12"
    )
    compiles = node.stats()["compiles"]
    assert compiles >= 4
    assert use_every_op(sys.executable, colossalai_path("0.3.0")).startswith("2.")
    assert node.stats()["compiles"] == compiles
