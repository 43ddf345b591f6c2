"""What earlier releases built still serves, unless it may be wrong. Never rewrite a fixture."""

import shutil
from pathlib import Path

import pytest
from support.extensions import Project
from support.libraries import build_library
from support.toolchains import nvrtc

V1 = Path(__file__).parent / "fixtures/v1"
V2 = V1.with_name("v2")


@pytest.fixture
def old(kiln):
    """The bundle has each source as it is loaded below, and the library's number was 1."""
    shutil.copytree(V1, kiln.node.folder, dirs_exist_ok=True)
    kiln.node.env |= {"OPKILN_TRUSTED_KEYS": str(V1 / "old.pub"), "OPKILN_CPU": "x86-64"}
    kiln.node.opkiln("import", "old.bundle")
    return kiln


def test_ops_serve(old):
    assert old.value("embedded.cc") == 1
    assert old.value("system.cc", {"OPKILN_NO_COMPILE": 1}, flags=["-lm"]) == 2
    assert old.compiles() == 0


def test_an_extension_serves_in_the_order_of_its_sources(old):
    project = Project(old.node, ".")
    assert project.answer("second.cc", "first.cc", env={"OPKILN_NO_COMPILE": 1}) == 42


def test_its_records_hold_comments_and_so_go_into_no_new_bundle(old):
    assert "kept its comments" in old.node.opkiln("export", "again.bundle", status=1).stderr
    assert old.node.report("verify")["sound"] == len(old.node.report("ls")) > 0


def test_a_link_that_read_more_than_it_listed_is_made_again(old):
    build_library(old.node.folder / "lib/libpart.a", 2)
    flags = ["-Llib", "-Wl,-lpart"]
    assert "kept no note of" in old.error("linked.cc", {"OPKILN_NO_COMPILE": 1}, flags=flags)
    assert old.value("linked.cc", flags=flags) == 2


def test_a_kernel_list_made_with_a_header_missing_is_made_again(old):
    old.load("tiled.cu", {"OPKILN_NO_COMPILE": 1}, include_dirs=["inlcude"])
    command = ["prewarm", "tiled.cu", "--include", "include", "--arch", "9.0"]
    report = old.node.report(*command, OPKILN_NVRTC=nvrtc("13.0"))
    assert [row["state"] for row in report] == ["built", "built"]


@pytest.fixture
def second(kiln):
    """The bundle has system.cc as an op, and as an object of a package in that folder."""
    shutil.copytree(V2, kiln.node.folder, dirs_exist_ok=True)
    kiln.node.env |= {"OPKILN_TRUSTED_KEYS": str(V2 / "old.pub"), "OPKILN_CPU": "x86-64"}
    kiln.node.opkiln("import", "old.bundle")
    return kiln


def test_an_op_of_version_2_serves(second):
    assert second.value("system.cc", {"OPKILN_NO_COMPILE": 1}) == 2


def test_records_of_version_2_are_redacted_for_a_new_bundle(second, make_node):
    second.node.opkiln("keygen", "new")
    second.node.opkiln("export", "again.bundle", OPKILN_SIGNING_KEY="new.key")
    assert b"unused" in (V2 / "old.bundle").read_bytes()
    assert b"unused" not in (second.node.folder / "again.bundle").read_bytes()
    other = make_node(OPKILN_TRUSTED_KEYS=second.node.folder / "new.pub")
    other.opkiln("import", second.node.folder / "again.bundle")
    assert other.report("verify")["sound"] == len(second.node.report("ls"))


def test_an_object_with_a_shortened_path_does_not_serve_a_source_that_stays_in_place(second):
    command = ["cc", "g++", "-Wall", "-MD", "-c", second.node.folder / "system.cc"]
    assert "not in the cache" in second.node.opkiln(*command, status=1, OPKILN_NO_COMPILE=1).stderr


@pytest.fixture
def commands(kiln):
    """The bundle has the two commands below. The second read build/n.h.gch, where N was `first`."""
    shutil.copy(V2 / "system.cc", kiln.node.folder)
    kiln.node.env["OPKILN_TRUSTED_KEYS"] = str(V2 / "commands.pub")
    kiln.node.opkiln("import", V2 / "commands.bundle")
    return kiln.node


def test_a_command_of_version_2_serves_the_compiler_that_made_it(commands):
    command = ["cc", "g++", "-Wall", "-MD", "-c", "system.cc"]
    result = commands.opkiln(*command, status=None, OPKILN_NO_COMPILE="1")
    if result.returncode == 0:
        assert "system.cc:" in result.stderr and "unused" in result.stderr
        assert "cstdlib" in (commands.folder / "system.d").read_text()
    else:
        assert "gcc 12.2.0" in result.stderr, "the record is found, and judged by its toolchain"


def test_a_command_of_version_2_that_read_a_precompiled_header_does_not_serve(commands):
    commands.write("a.c", "#include <n.h>\nint N;\n")
    commands.write("inc/n.h", "#define N second\n")
    command = ["cc", "gcc", "-Ibuild", "-Iinc", "-c", "a.c"]
    said = commands.opkiln(*command, status=1, OPKILN_NO_COMPILE="1").stderr
    assert "an earlier opkiln" in said or "gcc 12.2.0" in said
    commands.opkiln(*command)
    assert b"second" in (commands.folder / "a.o").read_bytes()
