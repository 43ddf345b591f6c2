"""Whoever reads a team store or a bundle gets compiled code, and none of the user's text."""

import re

import pytest
from support.extensions import Project
from support.toolchains import nvcc
from team.frames import unpacked

HEADER = """
    // SECRET in a header's comment
    #define UNUSED_MACRO "SECRET in a macro"
    #warning SECRET in a header's warning
"""
BODY = """
    #include "marked.h"
    #pragma message("SECRET in a message")
    // SECRET above a function
    {declaration}(int* x /* SECRET beside a parameter */) {{
      int unused; *x == 3;  // SECRET on a line that warns
      {end}
    }}
"""
HOST = BODY.format(declaration='extern "C" int answer', end="return 42;")
KERNEL = BODY.format(declaration="__global__ void fill", end="*x = 1;")
DEFINE = "NOTE=SECRET_in_a_define"
ENVIRONMENT = {
    "HF_TOKEN": "SECRET_in_the_environment",
    "CPATH": "/SECRET_in_a_search_path",
    "NVCC_APPEND_FLAGS": "-DMORE=SECRET_in_nvccs_variable",
}


def prewarm(node, path, *flags, **options):
    words = [f"--flag={flag}" for flag in flags]
    return node.opkiln("prewarm", path, "--define", DEFINE, "--arch=9.0", *words, **options)


def build_op(node, *flags, **options):
    return prewarm(node, node.write("op.cpp", HOST), *flags, **options)


def build_op_with_cxx(node, *flags, **options):
    return prewarm(node, node.write("op.cpp", f"#include <cstdlib>\n{HOST}"), *flags, **options)


def build_kernel(node, *flags, **options):
    return prewarm(node, node.write("k.cu", KERNEL), *flags, **options)


def build_kernel_with_nvcc(node, *flags, **options):
    node.write("k.cu", KERNEL)
    node.write("op.toml", 'sources = ["k.cu"]\ncompiler = "nvcc"')
    return prewarm(node, node.folder, *flags, OPKILN_NVCC=nvcc(), **options)


def build_extension(node, *flags):
    project = Project(node, ".")
    source = HOST.replace("int* x /*", "/*").replace("*x == 3", "unused == 3")
    project.write("ext.cpp", f"#include <torch/extension.h>\n{source}")
    return node.run(*project.command("ext.cpp", cflags=["-Wall", f"-D{DEFINE}", *flags]))


def build_object(node, *flags):
    node.write("part.cpp", HOST)
    return node.opkiln("cc", "g++", "-Wall", "-MD", f"-D{DEFINE}", *flags, "-c", "part.cpp")


@pytest.fixture
def builder(publisher, shared):
    node = publisher(**shared, **ENVIRONMENT)
    node.write("marked.h", HEADER)
    return node


def shared_bytes(node, tmp_path):
    """Each file of the team store, and a bundle with each of its artifacts, uncompressed."""
    node.stop()
    found = [unpacked(path.read_bytes()) for path in tmp_path.glob("shared/v1/*/*")]
    if node.opkiln("export", "all.bundle", status=None).returncode == 0:
        rest = (node.folder / "all.bundle").read_bytes().partition(b"\n")[2]
        while size := int.from_bytes(rest[:8], "little"):
            part, rest = rest[8 : 8 + size], rest[8 + size :]
            found.append(unpacked(part) if part.startswith(b"\x28\xb5\x2f\xfd") else part)
    return found


def secrets_in(contents):
    return {secret for content in contents for secret in re.findall(rb"SECRET[\w ']*", content)}


@pytest.mark.parametrize(
    "build, flag, kinds",
    [
        (build_op, "-g", {"host"}),
        (build_op_with_cxx, "-g", {"host"}),
        (build_kernel, "-lineinfo", {"scan", "device"}),
        (build_kernel, "-G", {"scan", "device"}),
        (build_kernel_with_nvcc, "-G", {"scan", "device"}),
        (build_object, "-flto", {"command"}),
        (build_kernel_with_nvcc, "-lineinfo", {"scan", "device"}),
        (build_extension, "-g", {"object", "extension"}),
        (build_object, "-g", {"command"}),
    ],
)
def test_no_marker_is_published_or_exported(builder, tmp_path, build, flag, kinds):
    assert "SECRET" in build(builder, flag).stderr, "the builder still sees its warnings"
    contents = shared_bytes(builder, tmp_path)
    published = builder.report("ls", "--remote")
    assert {row["kind"] for row in published} == kinds and len(contents) == 4 * len(published)
    assert secrets_in(contents) == set()


@pytest.mark.parametrize(
    "build, flags",
    [
        (build_object, ["-g3"]),
        (build_object, ["-g3", "-gz"]),
        (build_object, ["-frecord-gcc-switches"]),
        (build_extension, ["-ggdb3"]),
    ],
)
def test_a_build_that_quotes_its_source_stays_here(builder, tmp_path, build, flags):
    build(builder, *flags)
    assert shared_bytes(builder, tmp_path) == []


def test_prewarm_says_why_such_a_build_is_not_published(builder, tmp_path):
    assert "-g3 puts source text" in build_op_with_cxx(builder, "-g3", status=1).stderr
    wrapper = builder.write("cxx", '#!/bin/sh\nexec g++ "$@" -g3\n')
    wrapper.chmod(0o755)
    assert ".debug_macro" in build_op_with_cxx(builder, status=1, CXX=wrapper).stderr
    assert shared_bytes(builder, tmp_path) == []


def test_a_miss_is_still_explained_by_a_redacted_record(builder, reader, shared):
    path = builder.write("plain.cpp", 'extern "C" void plain() {}')
    builder.opkiln("prewarm", path, "--define", DEFINE, "--flag=-O1")
    node = reader(**shared, **ENVIRONMENT)
    node.opkiln("prewarm", path, "--define", DEFINE, "--flag=-O1")
    said = node.opkiln("explain", path, "--define=NOTE=2", "--flag=-O1", status=None).stdout
    assert "defines changed" in said and "flags" not in said
