"""torch's headers are precompiled once that pays, and never where it could change a meaning."""

import time

import pytest
from support.compilers import WatchedCompiler
from support.extensions import Project, source
from support.node import wait_until


def files(project):
    return list(project.node.store.glob("pch/*.gch"))


def with_header(project, text=None, **options):
    """Leaves the store with a precompiled header for these options."""
    project.write("first.cpp", text or source("base()"))
    project.answer("first.cpp", **options)
    project.precompile("first.cpp", **options)
    project.built()
    return project


def test_extensions_that_are_built_once_get_none_until_a_third_has_the_same_flags(project):
    for name, flags in [("one", []), ("two", []), ("other", ["-O1"])]:
        project.write("a.cpp", source("base()"))
        project.write("b.cpp", "#include <torch/extension.h>\n")
        assert project.answer("a.cpp", "b.cpp", name=name, cflags=flags) == 40
    time.sleep(0.3)
    assert files(project) == []
    project.answer("a.cpp", name="three")
    wait_until(project.precompiled)


def test_no_load_waits_for_one(project):
    compiler = WatchedCompiler(project.node)
    compiler.does("before", 'case "$*" in *c++-header*) while :; do :; done;; esac')
    for number in range(3):
        project.write("main.cpp", source(f"base() + {number}"))
        assert project.answer("main.cpp", env={"MAX_JOBS": 1}) == 40 + number
    assert (len(compiler.started()), project.precompiled()) == (4, 0)


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_other_extensions_use_the_same_one(make_node, compiler):
    project = Project(make_node(CXX=compiler))
    # Were it read again, by way of -include, its level would be 2.
    header = project.write(
        "torch/include/torch/extension.h", "#pragma once\nint level = __INCLUDE_LEVEL__;\n"
    )
    with_header(project, source("level"))
    project.write("two.cpp", "// Licence\n/* and\nmore */\n#include <cstddef>\n" + source("level"))
    project.write("inc/own.h", "")
    header.touch()
    loaded = project.node.run(
        *project.command("two.cpp", name="two", cflags=["-Iinc"]), OPKILN_VERBOSE=1
    )
    assert loaded.stdout == "1\n" and "/torch.h " in loaded.stderr
    assert project.built() == ["two", "two two.cpp"]
    assert len(files(project)) == 1


def test_other_flags_and_other_headers_do_not_get_it(project):
    with_header(project).write("main.cpp", source("base()"))
    assert project.answer("main.cpp", cflags=["-DBASE=41"]) == 41
    assert project.answer("main.cpp") == 40
    project.write("torch/include/c10/base.h", "inline int base() { return 42; }\n")
    assert project.answer("main.cpp") == 42


@pytest.mark.parametrize(
    ("start", "cflags"),
    [
        ("#define BASE 41\n", []),
        ('#include "own.h"\n', []),
        ("#include <own.h>\n", ["-I."]),
        ("#include <own>\n", ["-I."]),
        ("", ["-include", "own.h"]),
        ("// Not this one: \\\n#include <torch/extension.h>\n#define BASE 41\n", []),
        ("", ["-Ishadow"]),
    ],
)
def test_what_comes_first_is_heard(project, start, cflags):
    for name in ("own.h", "own"):
        project.write(name, "#define BASE 41\n")
    project.write("shadow/c10/base.h", "inline int base() { return 41; }\n")
    with_header(project).write("main.cpp", start + source("base()"))
    assert project.answer("main.cpp", cflags=cflags) == 41


def test_a_header_that_reads_the_extensions_name(project):
    header = "#pragma once\nenum { one = 1, two };\nint named = TORCH_EXTENSION_NAME;\n"
    guarded = f"#ifdef TORCH_EXTENSION_NAME\n{header}#else\nint named = 0;\n#endif\n"
    project.write("torch/include/torch/extension.h", guarded)
    with_header(project, source("named"), name="one").write("main.cpp", source("named"))
    assert [project.answer("main.cpp", name=name) for name in ("one", "two")] == [1, 2]


@pytest.mark.parametrize("harm", ["delete", "truncate", "overwrite", "gc"])
def test_a_lost_file_is_built_again(project, harm):
    (file,) = files(with_header(project))
    if harm == "gc":
        project.node.opkiln("gc", OPKILN_MAX_SIZE="500K")
        assert not file.exists()
    elif harm == "delete":
        file.unlink()
    else:
        content = file.read_bytes()
        file.write_bytes(content[:1000].ljust(len(content) if harm == "overwrite" else 0, b"\1"))
    for number in (1, 2):
        project.write("first.cpp", source(f"base() + {number}"))
        assert project.answer("first.cpp") == 40 + number
    wait_until(lambda: project.precompiled() == 2)


def test_an_error_of_the_users_leaves_it_whatever_the_error_says(project):
    before = files(with_header(project))
    project.write(
        "first.cpp", source("PCH") + "#error internal compiler error in precompiled header"
    )
    assert "'PCH' was not declared" in project.error("first.cpp")
    assert files(project) == before


def test_a_small_store_does_without(project):
    for number in range(3):
        project.write("main.cpp", source(f"base() + {number}"))
        assert project.answer("main.cpp", env={"OPKILN_MAX_SIZE": "1G"}) == 40 + number
    assert not (project.node.store / "pch").exists()
