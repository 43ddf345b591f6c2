"""Builders whose results would not load on the team's other machines."""

import shutil

from support import toolchains
from support.extensions import Project, source

PART = 'extern "C" int part();\nextern "C" int answer() { return part(); }'


def provide_part(node, name, number, symbol="part"):
    """A libpart.so that only this machine has, and that names itself `name`."""
    library = node.folder / "system" / name
    library.parent.mkdir()
    code = node.write("part.c", f"int {symbol}(void) {{ return {number}; }}")
    node.run("gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", code, "-o", library)
    library.with_name("libpart.so").symlink_to(name)
    node.env["LD_LIBRARY_PATH"] = library.parent
    return library.parent


def test_a_build_that_needs_an_absent_library_gives_way_and_fails_the_check(
    shared, publisher, reader
):
    def machine(make, library):
        project = Project(make(**shared))
        project.write("main.cpp", PART)
        folder = provide_part(project.node, library, 42)
        return project, {"ldflags": [f"-L{folder}", "-lpart"]}

    worker, options = machine(reader, "libpart.so.13")
    worker.node.env |= {"OPKILN_NO_COMPILE": 1, "OPKILN_RECORD": "ops.toml"}
    wrong, its_options = machine(publisher, "libpart.so.12")
    wrong.answer("main.cpp", **its_options)
    worker.error("main.cpp", **options)
    check = ["prewarm", "--file=ops.toml", "--check"]
    assert "needs libpart.so.12" in worker.node.opkiln(*check, status=1).stdout

    right, its_options = machine(publisher, "libpart.so.13")
    right.answer("main.cpp", **its_options)
    worker.node.opkiln(*check)
    assert worker.answer("main.cpp", **options) == 42


def test_an_op_that_fails_to_load_gives_way_to_the_next(shared, publisher, reader, tmp_path):
    """Nothing in a record shows that a symbol is missing."""
    text = 'extern "C" int NEEDED();\nextern "C" int answer() { return NEEDED(); }'
    load = "import opkiln; print(opkiln.load_op('op.cpp', flags=['-Wl,-z,undefs']).answer())"

    def publish(symbol):
        builder = publisher(**shared)
        builder.write("op.cpp", text)
        compiler = builder.write("cxx", f'#!/bin/sh\nexec g++ -DNEEDED={symbol} "$@"\n')
        compiler.chmod(0o755)
        builder.opkiln("prewarm", "op.cpp", "--flag=-Wl,-z,undefs", CXX=compiler)

    worker = reader(**shared, OPKILN_NO_COMPILE=1)
    worker.write("op.cpp", text)
    publish("absent")
    error = worker.python(load, status=1).stderr
    assert "undefined symbol: absent" in error and "does not load here" in error
    publish("getpagesize")
    publish("absent_too")
    assert worker.python(load).stdout == "4096\n"


def test_a_torch_extension_that_fails_to_load_gives_way_to_the_next(shared, publisher, reader):
    text = 'extern "C" int NEEDED();\nint loaded = NEEDED();'
    load = "import opkiln.torch; opkiln.torch.load('ext', ['ext.cpp'], is_python_module=False)"
    for symbol in ("getpid", "absent"):
        builder = publisher(**shared, TORCH_EXTENSIONS_DIR="built")
        builder.write("ext.cpp", text)
        compiler = builder.write("cxx", f'#!/bin/sh\nexec g++ -DNEEDED={symbol} "$@"\n')
        compiler.chmod(0o755)
        builder.python(load, CXX=compiler, status=int(symbol == "absent"))
    worker = reader(**shared, OPKILN_NO_COMPILE=1, TORCH_EXTENSIONS_DIR="built")
    worker.write("ext.cpp", text)
    worker.python(load)
    assert worker.stats()["remote_hits"] == 2


def test_what_a_toolkit_for_another_cuda_built_is_not_published(shared, publisher, tmp_path):
    project = Project(publisher(**shared, OPKILN_NVCC=toolchains.nvcc()))
    project.write("torch/version.py", "__version__ = '2.0.0'\ncuda = '11.8'\n")
    project.write("k.cu", source("42"))
    command = project.command("k.cu", cuda_cflags=["-Xcompiler=-fPIC"], ldflags=["-lcudart"])
    result = project.node.run(*command, OPKILN_RECORD="ops.toml", status=None)
    assert "is not published" in result.stderr and len(project.node.report("ls")) == 2
    project.node.opkiln("prewarm", "--file=ops.toml", status=None)
    assert not list(tmp_path.glob("shared/v1/*/*"))


def test_an_extension_is_refused_for_gpus_that_it_was_not_recorded_for(node):
    project = Project(node)
    project.write("k.cu", source("42"))
    flags = {"cuda_cflags": ["-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80"]}
    node.run(
        *project.command("k.cu", ldflags=["-lcudart"], **flags),
        OPKILN_RECORD="ops.toml",
        status=None,
    )
    node.env["LD_LIBRARY_PATH"] = toolchains.nvcc().parents[1] / "lib64"
    node.opkiln("prewarm", "--file=ops.toml", "--check", "--arch=8.0;8.6")
    error = node.opkiln("prewarm", "--file=ops.toml", "--check", "--arch=9.0", status=1).stderr
    assert "sm_80" in error and "TORCH_CUDA_ARCH_LIST" in error


def test_a_list_works_where_the_environment_is_in_another_folder(make_node):
    first, second = (Project(make_node(), "venv/site-packages") for _ in range(2))
    for project in (first, second):
        project.write("lib/main.cpp", source("base() + N", '"n.h"\n#include <torch/extension.h>'))
        project.write("lib/include/n.h", "#define N 2")

    def options(project):
        return {"cflags": [f"-I{project.folder}/lib/include"]}

    first.answer("lib/main.cpp", env={"OPKILN_RECORD": "ops.toml"}, **options(first))
    shutil.rmtree(first.folder)
    second.node.opkiln(
        "prewarm", "--file", first.node.folder / "ops.toml", PYTHONPATH=second.folder
    )
    assert second.answer("lib/main.cpp", env={"OPKILN_NO_COMPILE": 1}, **options(second)) == 42
