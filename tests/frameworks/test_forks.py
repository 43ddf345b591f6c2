"""A fork's edited op is the one that runs. The forks here are copies of real releases."""

import shutil
import sys
from pathlib import Path

import pytest
from opkiln._frameworks import recognition
from support.frameworks import (
    COLOSSALAI,
    DEEPSPEED,
    colossalai_path,
    deepspeed_environment,
    search_path,
    unpacked,
)

SCRIPTS = Path(__file__).with_name("scripts")
BINARY = """
    #include <Python.h>
    static PyObject* answer(PyObject* self, PyObject* arguments) { return PyLong_FromLong(7); }
    static PyObject* refuse(PyObject* self, PyObject* message) {
      return PyErr_Format(PyExc_RuntimeError, "%S", message);
    }
    static PyMethodDef functions[] = {
        {"flatten", answer, METH_VARARGS}, {"unflatten", refuse, METH_O}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "apex_C", 0, -1, functions};
    PyMODINIT_FUNC PyInit_apex_C(void) { return PyModule_Create(&module); }
"""


def fork(node, name, version, edits):
    """A folder for PYTHONPATH, in which each file of `edits` has one more line."""
    folder = node.folder / "fork"
    shutil.copytree(unpacked(name, version), folder, copy_function=shutil.copy)
    for pattern, line in edits.items():
        files = list(folder.rglob(pattern))
        assert files, pattern
        for file in files:
            file.write_text(f"{file.read_text()}\n{line}\n")
    return folder


def hooked(node, code, **variables):
    return node.opkiln("run", "--", sys.executable, node.write("job.py", code), **variables)


def test_deepspeed_builds_an_op_whose_header_is_edited(node):
    edits = {"cpu_adam.h": "#define EDITED 1", "fused_lamb_cuda_kernel.cu": "// A remark."}
    folder = fork(node, "deepspeed", DEEPSPEED, edits)
    variables = deepspeed_environment(node.folder / "built")
    variables["PYTHONPATH"] = search_path(folder, SCRIPTS, variables["PYTHONPATH"])
    code = """
        import deepspeed_setting
        from deepspeed.ops import op_builder

        op_builder.OpBuilder.jit_load = lambda *_: "built"
        for name in ("CPUAdam", "CPUAdam", "FusedLamb"):
            op = getattr(op_builder, f"{name}Builder")().load()
            print(getattr(op, "__name__", op))
    """
    result = hooked(node, code, **variables)
    assert result.stdout.split()[-3:] == [
        "built",
        "built",
        "opkiln._frameworks.deepspeed.fused_lamb",
    ]
    assert result.stderr.count("opkiln does not recognise") == 1 and "cpu_adam.h" in result.stderr


def test_colossalai_keeps_its_extension_for_an_edited_kernel(node):
    folder = fork(node, "colossalai", COLOSSALAI, {"multi_tensor_adam_kernel.cu": "int edited;"})
    code = """
        import colossalai_setting, importlib.util
        from colossalai.kernel import kernel_loader as loaders

        assert loaders.FusedOptimizerLoader.REGISTRY == [loaders.FusedOptimizerCudaExtension]
        assert not importlib.util.find_spec("colossalai._C.fused_optim_cuda")
        print(loaders.LayerNormLoader().load().__name__)
    """
    result = hooked(
        node, code, PYTHONPATH=search_path(folder, SCRIPTS, colossalai_path(COLOSSALAI))
    )
    assert result.stdout.split()[-1] == "opkiln._frameworks.colossalai.layer_norm"


def test_a_colossalai_builder_that_names_a_new_source_gets_no_stand_in(node):
    node.write("new.cpp", "int edited;")
    node.write(
        "colossalai/kernel/op_builder/builder.py",
        """
        class Builder:
            def __init__(self, *sources):
                self.sources_files = lambda: sources
            def import_op(self):
                return __import__("colossalai._C.cpu_adam")._C.cpu_adam
        """,
    )
    code = """
        import pytest
        from colossalai.kernel.op_builder.builder import Builder

        assert Builder().import_op().CPUAdamOptimizer
        pytest.raises(ImportError, Builder("new.cpp").import_op)
    """
    assert "does not recognise new.cpp" in hooked(node, code).stderr


def test_a_fork_that_tries_the_import_before_it_builds_gets_no_stand_in(node):
    sources = unpacked("colossalai", "0.3.0") / "colossalai/kernel/cuda_native/csrc"
    kernels = shutil.copytree(sources, node.folder / "megatron/fused_kernels")
    (kernels / "scaled_masked_softmax_cuda.cu").write_text("int edited;")
    node.write(
        "megatron/model/softmax.py",
        """
        from importlib.util import find_spec

        for name in ("scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"):
            print(bool(find_spec(name)))
        """,
    )
    assert hooked(node, "import megatron.model.softmax").stdout.split() == ["False", "True"]


def test_a_binary_that_loads_is_kept_with_its_own_errors(node, build_binary):
    build_binary(node.folder / "apex_C", BINARY)
    code = """
        import apex_C, pytest

        assert apex_C.flatten([]) == 7 and apex_C.__file__.endswith(".so")
        pytest.raises(RuntimeError, apex_C.unflatten, "its own").match("its own")
    """
    assert "opkiln" not in hooked(node, code).stderr


def test_a_binary_that_cannot_load_is_replaced_with_a_warning(node, build_binary):
    build_binary(node.folder / "apex_C", BINARY, needs="libtorch_cuda_cu.so")
    result = hooked(
        node, "import apex_C, torch; print(apex_C.flatten([torch.ones(1, 2)]).tolist())"
    )
    assert result.stdout == "[1.0, 1.0]\n"
    assert "cannot run here (libtorch_cuda_cu.so: cannot open" in result.stderr


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        (b"int a = 1; // b\n", b"/* c\n */ int a=1;", True),
        (b'f("http://a");', b'f("http://b");', False),
        (b"// a\nint b;", b"// a\nint c;", False),
        (b"/* a */ int b; /* c */", b"/* a */ int d; /* c */", False),
    ],
)
def test_only_comments_and_layout_are_left_out_of_a_digest(one, other, are_alike):
    assert (recognition.digest(one) == recognition.digest(other)) == are_alike
