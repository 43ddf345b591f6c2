"""The first release, built from this repository's history, on one team store with this one."""

import pytest
from support.toolchains import ROOT, installed
from team.ops import write_op

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

BUILD = f"""
    mkdir -p "$1/source" && git -C {ROOT} archive 69dc3c2 | tar -xC "$1/source"
    cmake -S "$1/source" -B "$1/build" -G Ninja -DOPKILN_PYTHON=OFF -DCMAKE_BUILD_TYPE=None \
      -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
      -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld
    cmake --build "$1/build" -j 2 && cmake --install "$1/build" --prefix "$1"
"""


@pytest.mark.parametrize("kind", ["folder", "nginx"])
def test_old_and_new_nodes_share_a_store(request, kind, publisher, reader):
    old = installed("first-release", ["sh", "-ec", BUILD, "sh"]) / "bin/opkiln"
    settings = request.getfixturevalue("shared" if kind == "folder" else kind)
    settings = settings if kind == "folder" else settings.settings("ops")

    def old_prewarm(make, *arguments, **options):
        node = make(**settings)
        return node.run(old, "prewarm", write_op(node), *arguments, **options)

    def new_prewarm(make, *arguments, **options):
        node = make(**settings)
        return node.opkiln("prewarm", write_op(node), *arguments, **options)

    # Both publish to one key, in turn.
    old_prewarm(publisher, "--cpu=x86-64")
    new_prewarm(publisher, "--cpu=x86-64-v2")
    old_prewarm(publisher, "--cpu=x86-64-v3")
    new_prewarm(publisher, "--cpu=x86-64-v4")
    old_prewarm(reader, "--check", "--cpu=x86-64,x86-64-v3")
    new_prewarm(reader, "--check", "--cpu=x86-64,x86-64-v2,x86-64-v3,x86-64-v4")

    operator = publisher(**settings)
    (oldest,) = (row for row in operator.report("ls", "--remote") if row["target"] == "x86-64")
    operator.opkiln("rm", "--remote", oldest["id"])
    old_prewarm(reader, "--check", "--cpu=x86-64", status=1)
    old_prewarm(reader, "--check", "--cpu=x86-64-v3")
    old_prewarm(publisher, "--cpu=x86-64")
    new_prewarm(reader, "--check", "--cpu=x86-64", status=1)
    new_prewarm(reader, "--check", "--cpu=x86-64-v2,x86-64-v3,x86-64-v4")
