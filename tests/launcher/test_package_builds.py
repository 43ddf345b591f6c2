"""Compiles that are part of a package's build, by `opkiln install` or in an installer's folder."""

import json
import shutil

import pytest
from support import toolchains

SOURCE = """
    #include <stdio.h>
    #include "../shared/number.h"
    #include <library.h>
    const char* names[] = {__FILE__, LIBRARY_FILE};
    int number = NUMBER;
"""


def write_repository(builder, root, source="a.c", environment="venv"):
    builder.write(f"{root}/python/pyproject.toml", "")
    builder.write(f"{root}/shared/number.h", "#define NUMBER 1\n")
    header = builder.write(
        f"{environment}/include/library.h", "const char LIBRARY_FILE[] = __FILE__;\n"
    )
    return [f"-I{header.parent}", "-g", "-c", builder.write(f"{root}/csrc/{source}", SOURCE)]


def compile_in(builder, folder, *command, **variables):
    (builder.folder / folder).mkdir(parents=True, exist_ok=True)
    builder.cc(*command, "-o", "a.o", cwd=builder.folder / folder, **variables)
    return builder.read(f"{folder}/a.o")


def installing(builder, root):
    return {
        "_OPKILN_JOURNAL": str(builder.write("journal", "")),
        "_OPKILN_PACKAGE": "sample",
        "_OPKILN_PACKAGE_ROOT": str(builder.folder / root),
    }


def events(builder):
    return [json.loads(line) for line in builder.read("journal").splitlines()]


def test_every_route_shares_the_objects_of_a_project_in_a_subdirectory(builder):
    flags = write_repository(builder, "copy", environment="first venv")
    built = compile_in(builder, "temporary", "gcc", *flags, **installing(builder, "copy"))
    assert b"./csrc/a.c" in built
    for root in ("pip-req-build-x", "pip-wheel-x/sample_1", "uv/git-v0/checkouts/1a/2b"):
        flags = write_repository(builder, root)
        assert compile_in(builder, f"{root}/python/build/temp", "gcc", *flags) == built
    assert builder.counts() == (1, 3)
    assert "sample" in builder.opkiln("ls").stdout


def test_an_editable_build_keeps_its_paths_and_hits_from_a_new_build_folder(builder):
    flags = write_repository(builder, "project")
    variables = {**installing(builder, "project"), "_OPKILN_EDITABLE": "1"}
    for folder in ("temporary-1", "temporary-2"):
        built = compile_in(builder, folder, "gcc", *flags, **variables)
        assert bytes(flags[-1]) in built
        assert b"temporary" not in built
    assert builder.counts() == (1, 1)


@pytest.mark.parametrize("source", ["a.c", "a.cu"])
def test_no_path_of_the_builder_reaches_an_object(builder, source):
    flags = write_repository(builder, "my copy", source)
    if source == "a.cu":
        command = [toolchains.nvcc(), "--no-compress"]
        text = SOURCE + "#include <assert.h>\n__global__ void k(int* x) { assert(x); dim3 d; }"
    else:
        # A copy of the driver finds its parts and its own headers beside itself.
        shutil.copy("/usr/bin/gcc", builder.script("gcc/bin/gcc", ""))
        (builder.folder / "gcc/lib").symlink_to("/usr/lib")
        command = [builder.folder / "gcc/bin/gcc", "-fno-canonical-system-headers"]
        text = SOURCE + "size_t size;"
    flags[-1].write_text(text)
    (builder.folder / "link").symlink_to("temporary")
    variables = {**installing(builder, "my copy"), "PWD": str(builder.folder / "link")}
    built = compile_in(builder, "temporary", *command, *flags, **variables)
    assert b"./csrc/" + source.encode() in built
    for folder in (builder.folder, toolchains.HOME, builder.env.get("TMPDIR", "/tmp") + "/"):
        assert str(folder).encode() not in built


def test_the_journal_says_what_a_build_read_outside_its_package(builder):
    flags = write_repository(builder, "project")
    for is_hit in (False, True):
        compile_in(builder, "build", "gcc", *flags, **installing(builder, "project"))
        outside = [str(builder.folder / "venv/include")]
        assert events(builder)[-1] == {"done": str(flags[-1]), "hit": is_hit, "outside": outside}


def test_the_journal_names_uncached_and_native_compiles(builder):
    builder.write("a.c", "int main() {}\n")
    builder.cc("gcc", "a.c", "-o", "program", **installing(builder, "."))
    assert events(builder) == [{"uncached": "a.c", "in": str(builder.folder)}]
    builder.write("flags", "-march=native")
    for command in (["gcc", "@flags"], [toolchains.nvcc(), "-Xcompiler", "-O1,-march=native"]):
        builder.cc(*command, "-c", "a.c", **installing(builder, "."))
        assert {"native": True} in events(builder)
