"""torch's headers are precompiled once, and never where that could change what a source means."""

import pytest
from support.extensions import Project, source

PRECOMPILED = "torch torch/extension.h"


def files(project):
    return list(project.node.store.glob("pch/*"))


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_other_extensions_use_the_same_one(make_node, compiler):
    project = Project(make_node(CXX=compiler))
    # Were it read again, by way of -include, its level would be 2.
    project.write(
        "torch/include/torch/extension.h", "#pragma once\nint level = __INCLUDE_LEVEL__;\n"
    )
    project.write("one.cpp", source("level"))
    project.write("two.cpp", "// Licence\n/* and\nmore */\n#include <cstddef>\n" + source("level"))
    project.write("inc/own.h", "")
    assert project.answer("one.cpp", name="one") == 1
    assert project.built() == ["one", "one one.cpp", PRECOMPILED]
    (project.folder / "torch/include/torch/extension.h").touch()
    assert project.answer("two.cpp", name="two", cflags=["-Iinc"]) == 1
    assert project.built() == ["two", "two two.cpp"]
    assert len(files(project)) == 1


def test_other_flags_and_other_headers_get_their_own(project):
    project.write("main.cpp", source("base()"))
    assert project.answer("main.cpp") == 40
    assert project.answer("main.cpp", cflags=["-DBASE=41"]) == 41
    project.write("torch/include/c10/base.h", "inline int base() { return 42; }\n")
    assert project.answer("main.cpp") == 42
    assert project.built().count(PRECOMPILED) == 3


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
    project.write("main.cpp", start + source("base()"))
    assert project.answer("main.cpp", cflags=cflags) == 41


def test_a_header_that_reads_the_extensions_name(project):
    header = "#pragma once\nenum { one = 1, two };\nint named = TORCH_EXTENSION_NAME;\n"
    guarded = f"#ifdef TORCH_EXTENSION_NAME\n{header}#else\nint named = 0;\n#endif\n"
    project.write("torch/include/torch/extension.h", guarded)
    project.write("main.cpp", source("named"))
    assert [project.answer("main.cpp", name=name) for name in ("one", "two")] == [1, 2]


@pytest.mark.parametrize("harm", ["delete", "truncate", "gc"])
def test_a_lost_file_is_built_again(project, harm):
    project.write("main.cpp", source("base()"))
    assert project.answer("main.cpp") == 40
    (file,) = files(project)
    if harm == "gc":
        project.node.opkiln("gc", OPKILN_MAX_SIZE="500K")
        assert not file.exists()
    elif harm == "delete":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:1000])
    project.write("main.cpp", source("base() + 1"))
    assert project.answer("main.cpp") == 41
    assert project.built().count(PRECOMPILED) == 2


def test_a_small_store_does_without(project):
    project.write("main.cpp", source("base()"))
    assert project.answer("main.cpp", env={"OPKILN_MAX_SIZE": "1G"}) == 40
    assert (project.built(), files(project)) == (["ext", "ext main.cpp"], [])
