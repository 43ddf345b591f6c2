"""opkiln.torch.load and load_inline, on the installed torch. Most sources here include only
Python.h, since torch's own headers take a minute."""

import functools
import inspect
import os
import shlex
import subprocess
import sys
from pathlib import Path

import opkiln.torch
import pytest
import torch
from opkiln._jit.cpp_extension import flags, loader, spec
from support import toolchains
from support.extensions import built_since
from support.node import COMMAND
from torch.utils import cpp_extension

MODULE = """
#include <Python.h>
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
inline long& TORCH_EXTENSION_NAME() { static long value = %s; return value; }
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(TORCH_EXTENSION_NAME()); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "light", nullptr, -1, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
BINDINGS = """#include <torch/extension.h>
int factor();
torch::Tensor scale(torch::Tensor x) { return x * factor(); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", scale); }
"""
TWICE = """
torch::Tensor twice(torch::Tensor x) { TORCH_CHECK(x.dim() == 1, "flat"); return x * 2; }
TORCH_LIBRARY(heavy, m) { m.def("twice", twice); }
"""


@pytest.fixture(autouse=True)
def extensions_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0+PTX;8.0")
    monkeypatch.setenv("TORCH_NO_COMPILER_WRAPPER", "1")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(toolchains.nvcc().parents[1]))


def write(folder, name, text):
    (folder / name).write_text(text)
    return str(folder / name)


def describe(function, *args, **kwargs):
    builder = flags.TorchBuilder()
    arguments = loader._bind(builder.signature(function), args, kwargs)
    return spec.describe(arguments, builder)


@pytest.mark.parametrize("function", ["load", "load_inline"])
def test_the_signatures_are_torchs(function):
    def shape(module):
        parameters = inspect.signature(getattr(module, function)).parameters.values()
        return [(it.name, it.kind, it.default) for it in parameters]

    assert shape(opkiln.torch) == shape(cpp_extension)


@pytest.mark.parametrize("cuda_flags", [["-O3"], ["-std=c++17", "-arch=sm_80"]])
def test_the_flags_are_torchs(tmp_path, monkeypatch, cuda_flags):
    def arguments():
        return {
            "name": f"flags{len(cuda_flags)}",
            "sources": [write(tmp_path, "a.cpp", ""), write(tmp_path, "b.cu", "")],
            "extra_cflags": ["-O2 -DA=1", r"-DB=\"b\"", "'-DC=c d'"],
            "extra_cuda_cflags": list(cuda_flags),
            "extra_ldflags": ["-lm", "-Wl,-rpath,'$$ORIGIN'"],
            "extra_include_paths": ["in c"],
            "build_directory": str(tmp_path),
        }

    fields = describe("load", **arguments())
    monkeypatch.setattr(cpp_extension, "_run_ninja_build", lambda *_, **__: None)
    monkeypatch.setattr(cpp_extension, "verify_ninja_availability", lambda: None)
    monkeypatch.setattr(cpp_extension, "_import_module_from_library", lambda *_: None)
    cpp_extension.load(**arguments())
    lines = (tmp_path / "build.ninja").read_text().replace("$$", "$").splitlines()
    ninja = dict(line.split(" = ", 1) for line in lines if " = " in line)
    apart = [fields["torch_dir"] + b"/" + folder for folder in fields["torch_includes"]]
    apart += [fields["python_include"], fields["cuda_home"] + b"/include"]
    for kind in ("cflags", "cuda_cflags", "ldflags"):
        words = shlex.split(ninja[kind].replace("-isystem ", "-isystem"))
        folders = [os.path.realpath(word[8:]).encode() for word in words if "-isystem" in word]
        assert sorted(folders) == sorted(map(os.path.realpath, apart if kind != "ldflags" else []))
        rest = [it for it in words if "-isystem" not in it and cpp_extension.CUDA_HOME not in it]
        assert sorted(map(os.fsdecode, fields[kind])) == sorted(rest)


@pytest.mark.parametrize(
    "options",
    [
        {"functions": "f"},
        {"functions": {"f": "Does f.", "g": "Does g."}, "with_pytorch_error_handling": False},
        {"functions": ["f"], "cuda_sources": "void g();", "gil_not_used": True},
        {"cuda_sources": "void g();", "no_implicit_headers": True},
    ],
)
def test_inline_sources_are_torchs(tmp_path, monkeypatch, options):
    sources = ["void f();", "void g();"]
    texts = describe("load_inline", "inline", sources, build_directory=tmp_path, **options)["texts"]
    assert sources == ["void f();", "void g();"]
    monkeypatch.setattr(cpp_extension, "_jit_compile", lambda *_, **__: None)
    cpp_extension.load_inline("inline", sources, build_directory=str(tmp_path), **options)
    assert texts == {bytes(path): path.read_bytes() for path in tmp_path.glob("*.c*")}


def test_an_edit_gives_new_code_and_the_old_keeps_working(tmp_path):
    def load(value):
        return opkiln.torch.load("edited", write(tmp_path, "module.cpp", MODULE % value))

    first, second = load(1), load(2)
    assert (first.answer(), second.answer()) == (1, 2)
    assert load(1) is first
    assert Path(first.__file__).read_bytes().startswith(b"\x7fELF")
    assert Path(first.__file__).parent == tmp_path / "extensions/edited"
    assert sys.modules["edited"] is first


def test_a_build_directory_gets_the_library(tmp_path):
    path = write(tmp_path, "module.cpp", MODULE % "VALUE")
    module = opkiln.torch.load("placed", [Path(path)], ["-DVALUE=3"], build_directory=tmp_path)
    assert module.answer() == 3
    assert cpp_extension._import_module_from_library("placed", str(tmp_path), True).answer() == 3


@pytest.mark.parametrize("is_python_module", [True, False])
def test_origin_is_the_build_folder(tmp_path, is_python_module):
    name = f"near{int(is_python_module)}"
    write(tmp_path, "near.cpp", f"long {name}_value() {{ return 5; }}")
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-o", f"lib{name}.so", "near.cpp"], cwd=tmp_path, check=True
    )
    loaded = opkiln.torch.load(
        name,
        write(tmp_path, "module.cpp", f"long {name}_value();" + MODULE % f"{name}_value()"),
        extra_ldflags=["-L.", f"-l{name}", "-Wl,-rpath,'$$ORIGIN'"],
        build_directory=tmp_path,
        is_python_module=is_python_module,
    )
    assert (
        loaded.answer() == 5
        if is_python_module
        else os.path.samefile(loaded, tmp_path / f"{name}.so")
    )


def test_a_module_loads_whatever_becomes_of_its_build_folder(tmp_path, shared_node):
    path = write(tmp_path, "module.cpp", MODULE % 7)
    code = f"import opkiln.torch; assert opkiln.torch.load('homeless', {path!r}).answer() == 7"
    shared_node.python(code, TORCH_EXTENSIONS_DIR=f"{path}/not a folder")
    shared_node.python(code, TORCH_EXTENSIONS_DIR=tmp_path)
    (tmp_path / "homeless/homeless.so").write_bytes(b"written over in place")
    shared_node.python(code, TORCH_EXTENSIONS_DIR=tmp_path)


def test_warnings_are_shown_by_the_compile_and_by_a_verbose_hit(tmp_path, capfd):
    path = write(tmp_path, "module.cpp", "#warning mind this\n" + MODULE % 1)
    shown = []
    for verbose in (False, False, True):
        opkiln.torch.load("warns", path, verbose=verbose)
        shown.append(capfd.readouterr().err.count("warning: #warning mind this"))
    assert shown == [1, 0, 1]


def test_a_standalone_program(tmp_path):
    main = write(tmp_path, "main.cpp", "int main() { return 7; }")
    program = opkiln.torch.load("program", main, is_python_module=False, is_standalone=True)
    assert subprocess.call([program]) == 7


def test_a_cuda_source(tmp_path):
    cuda = "__global__ void fill(int* x) { *x = 1; }\nlong from_cuda() { return 5; }"
    host = "long from_cuda();\n" + MODULE % "from_cuda()"
    module = opkiln.torch.load_inline("with_cuda", host, cuda, no_implicit_headers=True)
    assert module.answer() == 5
    assert all(arch in Path(module.__file__).read_bytes() for arch in (b"sm_80", b"sm_90"))


def test_torchs_headers(tmp_path, shared_node):
    def load(factor):
        factor_file = write(tmp_path, "factor.cpp", f"int factor() {{ return {factor}; }}")
        return opkiln.torch.load("heavy", [write(tmp_path, "bindings.cpp", BINDINGS), factor_file])

    double = load(2)
    built_since(shared_node)
    triple = load(3)
    assert built_since(shared_node) == ["heavy", "heavy factor.cpp"]
    assert [module.scale(torch.ones(2)).tolist() for module in (double, triple)] == [[2, 2], [3, 3]]

    inline = opkiln.torch.load_inline("heavy_inline", TWICE, functions={"twice": "Doubles."})
    assert built_since(shared_node) == ["heavy_inline", "heavy_inline main.cpp"]
    assert inline.twice(torch.ones(1)).item() == torch.ops.heavy.twice(torch.ones(1)).item() == 2
    assert "Doubles." in inline.twice.__doc__
    with pytest.raises(RuntimeError, match="flat"):
        inline.twice(torch.ones(2, 2))
    libraries = [row for row in shared_node.report("ls") if row["kind"] == "extension"]
    built = {row["op"]: row["toolchain"] for row in libraries}
    assert "embedded Clang" in built["heavy"] and "embedded Clang" in built["heavy_inline"]


def test_a_library_of_clangs_that_does_not_load_is_left_to_gcc(tmp_path):
    odd = "#ifdef __clang__\nlong absent();\n#define ODD absent()\n#else\n#define ODD 5\n#endif\n"
    write(tmp_path, "cuda_runtime.h", odd)  # Only a library's header can tell the compilers apart.
    start = "#if 0\n#include <torch/types.h>\n#endif\n#include <cuda_runtime.h>\n"
    (tmp_path / "own").mkdir()
    path = write(tmp_path, "own/module.cpp", start + MODULE % "ODD")
    assert opkiln.torch.load("odd", path, extra_include_paths=[str(tmp_path)]).answer() == 5
    assert len(list(tmp_path.glob("extensions/odd/odd.opkiln-*.so"))) == 2


def test_ops_under_the_extensions_name_are_renamed_as_in_torch(tmp_path):
    def load(value):
        text = f"// TORCH_LIBRARY(TORCH_EXTENSION_NAME, m)\nint value = {value};"
        return opkiln.torch.load("ops", write(tmp_path, "ops.cpp", text), is_python_module=False)

    assert [Path(load(value)).name for value in (1, 2, 1)] == ["ops.so", "ops_v1.so", "ops.so"]
    assert os.path.realpath(load(2)) in torch.ops.loaded_libraries


def test_an_inline_extension_may_be_empty_and_then_edited():
    options = {"no_implicit_headers": True, "is_python_module": False}
    texts = ["int value = 1;", ""]
    assert len({opkiln.torch.load_inline("bare", text, **options) for text in texts}) == 2


def test_a_warm_load_does_without_torchs_builder(tmp_path, shared_node):
    path = write(tmp_path, "module.cpp", MODULE % 4)
    code = f"""
        import sys, opkiln.torch
        assert opkiln.torch.load("warm", {path!r}).answer() == 4
        print("torch.utils.cpp_extension" in sys.modules)
        """
    shared_node.python(code)
    assert shared_node.python(code, OPKILN_NO_COMPILE=1).stdout == "False\n"


def test_standing_in(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_originals", {})
    monkeypatch.setattr(cpp_extension, "load", cpp_extension.load)
    monkeypatch.setattr(cpp_extension, "load_inline", cpp_extension.load_inline)
    monkeypatch.setattr(cpp_extension, "_jit_compile", lambda *_, **__: "torch's own")
    signature = inspect.signature(cpp_extension.load)
    for _ in range(2):
        loader.patch_loaders(cpp_extension)
    assert inspect.signature(cpp_extension.load) == signature
    assert cpp_extension.load("stood", write(tmp_path, "module.cpp", MODULE % 6)).answer() == 6
    assert cpp_extension.load("sycl", ["kernel.sycl"]) == "torch's own"
    assert opkiln.torch.load_inline("sycl", "", sycl_sources="void f();") == "torch's own"


def test_a_failing_jit_compile_is_not_left_to_torch_to_try_again(tmp_path, monkeypatch):
    tried = []
    theirs = functools.wraps(cpp_extension._jit_compile)(lambda *_, **__: tried.append(True))
    monkeypatch.setattr(loader, "_originals", {"_jit_compile": theirs})
    for source, flag, message in [
        ("#error broken", "-lm", "#error broken"),
        ("", "-lnone", "link"),
    ]:
        arguments = {
            **dict.fromkeys(inspect.signature(theirs).parameters),
            "name": "failing",
            "sources": [write(tmp_path, "main.cpp", source)],
            "extra_ldflags": [flag],
        }
        with pytest.raises(
            RuntimeError, match=f"(?s)^Error building extension 'failing'.*{message}"
        ):
            loader._jit_compile((), arguments)
    assert not tried


def test_the_hooks_on_torchs_builder_import_no_optimizer_or_norm(shared_node):
    code = "import sys, torch.utils.cpp_extension; print(*sys.modules)"
    modules = shared_node.opkiln("run", "--", sys.executable, "-c", code).stdout.split()
    assert "opkiln._jit.cpp_extension.loader" in modules
    assert not [name for name in modules if name.startswith("opkiln.torch")]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"is_standalone": True}, ValueError, "is_python_module=False"),
        ({"extra_cflags": "-O2"}, TypeError, "extra_cflags must be a list"),
        ({"extra_cflags": ["-DA='"]}, ValueError, "never closed"),
        ({"nonsense": 1}, TypeError, "nonsense"),
        ({"sources": []}, RuntimeError, "no sources"),
        ({}, RuntimeError, "main.cpp:1:2: error: #error broken"),
    ],
)
def test_wrong_calls(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        main = write(tmp_path, "main.cpp", "#error broken")
        opkiln.torch.load(**{"name": "wrong", "sources": main, **options})


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_no_gpu_and_no_list(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    with pytest.raises(opkiln.Error, match="TORCH_CUDA_ARCH_LIST"):
        opkiln.torch.load("blind", "kernel.cu")


def test_the_ranks_of_an_unmodified_job_share_one_build_despite_a_stale_lock(node):
    node.write("module.cpp", MODULE % 8)
    node.write("extensions/ranks/lock", "")
    code = "from torch.utils.cpp_extension import load; print(load('ranks', 'module.cpp').answer())"
    command = [COMMAND, "run", "--", sys.executable, "-c", code]
    ranks = [node.start(*command, TORCH_EXTENSIONS_DIR="extensions") for _ in range(2)]
    assert [rank.communicate()[0] for rank in ranks] == ["8\n", "8\n"]
    # One object and its link.
    assert node.stats()["compiles"] == 2
