"""`cmake --install` and the .deb."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PARTS = [
    "lib/libopkiln.so",
    "include/opkiln/opkiln.h",
    "include/opkiln/op.h",
    "lib/cmake/opkiln/opkilnConfig.cmake",
    "lib/pkgconfig/opkiln.pc",
    "lib/systemd/user/opkiln.service",
    "share/doc/opkiln/LICENSE",
]


def check_prefix(node, prefix):
    assert [part for part in PARTS if not (prefix / part).is_file()] == []
    assert [path for path in prefix.rglob("*") if not path.resolve().is_relative_to(prefix)] == []
    source = node.write("answer.cpp", 'extern "C" int answer() { return 42; }')
    node.run(prefix / "bin/opkiln", "prewarm", source)
    assert node.stats()["compiles"] == 1
    assert f" {prefix}\n" in node.run(prefix / "bin/opkiln", "doctor").stdout


def test_cmake_install(node):
    node.run("cmake", "--install", ROOT / "build", "--prefix", node.folder / "prefix")
    check_prefix(node, node.folder / "prefix")


@pytest.mark.slow
def test_the_deb(node):
    node.run(ROOT / "packaging/deb.sh")
    (package,) = ROOT.glob("dist/opkiln_*.deb")
    depends = node.run("dpkg-deb", "--field", package, "Depends").stdout
    assert "libsqlite3" in depends
    assert "llvm" not in depends
    node.run("dpkg-deb", "--extract", package, "root")
    check_prefix(node, node.folder / "root/usr")
