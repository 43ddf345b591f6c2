"""`cmake --install` and the .deb."""

import pytest
from support import roots
from support.toolchains import ROOT

PARTS = [
    "lib/libopkiln.so",
    "include/opkiln/opkiln.h",
    "include/opkiln/op.h",
    "lib/cmake/opkiln/opkilnConfig.cmake",
    "lib/pkgconfig/opkiln.pc",
    "lib/systemd/user/opkiln.service",
    "share/doc/opkiln/LICENSE",
]


def check_parts(prefix):
    assert [part for part in PARTS if not (prefix / part).is_file()] == []


def test_cmake_install(node):
    prefix = node.folder / "prefix"
    node.run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    check_parts(prefix)
    assert [path for path in prefix.rglob("*") if not path.resolve().is_relative_to(prefix)] == []
    source = node.write("answer.cpp", 'extern "C" int answer() { return 42; }')
    node.run(prefix / "bin/opkiln", "prewarm", source)
    assert node.stats()["compiles"] == 1
    assert f" {prefix}\n" in node.run(prefix / "bin/opkiln", "doctor").stdout


@pytest.mark.slow
@roots.needs_root
def test_the_deb_serves_a_c_program_on_a_bare_system(node):
    node.run(ROOT / "packaging/deb.sh")
    (package,) = ROOT.glob("dist/opkiln_*.deb")
    system = roots.debian(node.folder, package)
    prefix = system.outside("/usr")
    check_parts(prefix)
    source, program = ROOT / "examples/c_program/main.c", prefix / "bin/adam_step"
    node.run("cc", source, "-idirafter", prefix / "include", prefix / PARTS[0], "-o", program)
    user = system.new_user("user")
    assert user.run("adam_step").stdout == "0.900 2.100 2.900 4.100\n"
    assert " /usr\n" in user.run("opkiln", "doctor").stdout
