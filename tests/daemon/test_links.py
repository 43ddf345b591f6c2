"""Whatever the linker read is an input, however it was led there."""

import shutil

import pytest
from support.libraries import build_library

PART = 'extern "C" int part();'
ROUTES = {
    "thin archive": (["-Llib", "-lpart"], "libpart.a"),
    "dotted name": (["-Llib", "-lmy.solver"], "libmy.solver.a"),
    "inside -Wl": (["-Wl,-L,lib,--whole-archive,-lpart,--no-whole-archive"], "libpart.a"),
    "after -Xlinker": (["-Xlinker", "--library-path=lib", "-Xlinker", "-l:libpart.a"], "libpart.a"),
    "script": (["-Llib", "-lscript"], "libpart.a"),
}


@pytest.mark.parametrize("linker", ["bfd", "lld"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_rebuilt_static_library(kiln, route, linker):
    flags, name = ROUTES[route]
    op, library = kiln.op("part()", head=PART), kiln.node.folder / "lib" / name
    kiln.node.write("lib/libscript.so", f'INPUT("{library}")')
    compiler = {"CXX": "clang++-19" if linker == "lld" else "g++"}
    for number in (1, 2, 2, 1):
        build_library(library, number, thin=route == "thin archive")
        assert kiln.value(op, compiler, flags=[*flags, f"-fuse-ld={linker}"]) == number
    assert kiln.compiles() == 2


def with_linker(node, script):
    node.write("bin/ld", f"#!/bin/sh\n{script}\n").chmod(0o755)
    node.env["PATH"] = f"{node.folder}/bin:{node.env['PATH']}"


def test_a_library_in_a_folder_that_only_the_linker_knows(kiln):
    folder = kiln.node.folder / "installed here"
    with_linker(kiln.node, f'exec {shutil.which("ld")} "$@" "-L{folder}"')
    op = kiln.op("part()", head=PART, more='libraries = ["part"]')
    for number in (1, 2):
        build_library(folder / "libpart.a", number)
        assert kiln.value(op) == number


def test_a_linker_too_old_to_say_what_it_read(kiln):
    refusal = 'case "$*" in *--dependency-file*|--help) exit 1;; esac'
    with_linker(kiln.node, f'{refusal}; exec {shutil.which("ld")} "$@"')
    op = kiln.op("part()", head=PART)
    for number in (1, 2, 2):
        build_library(kiln.node.folder / "lib/libpart.a", number, thin=True)
        assert kiln.value(op, flags=["-Llib", "-Wl,-lpart"]) == number
    assert kiln.compiles() == 2


def test_another_checkout_hits_with_the_same_library_and_misses_with_its_own(kiln):
    for checkout, number in [("one", 1), ("two", 1), ("three", 3)]:
        op = kiln.op("part()", f"{checkout}/op", head=PART)
        build_library(op / "lib/libpart.a", number)
        assert kiln.value(op, cwd=op, flags=["-Llib", "-Wl,-lpart"]) == number
    assert kiln.compiles() == 2


def test_a_build_is_not_served_where_the_cxx_runtime_is_too_old(kiln):
    op = kiln.op("std::to_string(1.5).size()", head="#include <string>")
    assert kiln.value(op) == 8
    kiln.node.write("old/versions", "GLIBCXX_3.4 { local: *; };")
    old = [
        "gcc",
        "-shared",
        "-xc",
        "/dev/null",
        "-Wl,--version-script=versions",
        "-o",
        "libstdc++.so.6",
    ]
    kiln.node.run(*old, cwd=kiln.node.folder / "old")
    errors = kiln.start(
        op, OPKILN_NO_COMPILE=1, LD_LIBRARY_PATH=kiln.node.folder / "old"
    ).communicate()[1]
    assert "is not in the cache" in errors and "old/libstdc++.so.6 lacks" in errors
