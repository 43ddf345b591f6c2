"""FlashInfer, TileLang, tvm-ffi, the CuTe DSL and Triton, on nodes with and without a toolchain."""

import os
import sys
from pathlib import Path

import pytest
from support.jit_jobs import SCRIPTS
from support.pages import follow
from support.serving import Server

pytestmark = pytest.mark.timeout(900)

JOB = "flashinfer:page", "tilelang:1", "quack:1024", "triton", "tvm_ffi"
COMPILES = {"flashinfer": 2, "tilelang": 3, "cute": 1, "triton": 2, "tvm-ffi": 1}


@pytest.fixture(scope="module")
def team(tmp_path_factory, keys):
    return {
        "OPKILN_REMOTE": tmp_path_factory.mktemp("team").as_uri(),
        "OPKILN_TRUSTED_KEYS": keys / "team.pub",
    }


@pytest.fixture(scope="module")
def first(tmp_path_factory, keys, team):
    """It has run and recorded the job, and has published that."""
    node = Server(tmp_path_factory.mktemp("first"), **team, OPKILN_SIGNING_KEY=keys / "team.key")
    node.kernels = node.serve(*JOB, OPKILN_RECORD="job.toml")["kernels"]
    node.counts = node.jit_counts()
    node.opkiln("prewarm", "--file", "job.toml")
    return node


def test_the_first_node_compiles_each_kernel_once(first):
    assert len(first.kernels) == 6
    assert {jit: compiles for jit, (_, compiles) in first.counts.items()} == COMPILES
    assert "JIT flashinfer" in first.opkiln("stats").stdout
    saved = first.stats()["saved_ms"]
    first.opkiln("prewarm", "--file", "job.toml")
    assert first.stats()["saved_ms"] == saved
    said = first.opkiln("explain", "--jits", status=1).stdout
    for file in ("flashinfer page.cu", "tilelang lib0.c"):
        assert f"{file} is not in the cache: nothing like it has been built" in said


def test_a_node_with_no_compiler_gets_the_same_bytes_from_a_bundle(first, tmp_path, keys):
    first.opkiln("export", "job.bundle", "--file", "job.toml")
    node = Server(tmp_path, has_toolchain=False, OPKILN_TRUSTED_KEYS=keys / "team.pub")
    check = "prewarm", "--file", first.folder / "job.toml", "--check"
    assert "only the job can build it" in node.opkiln(*check, status=1).stdout
    node.opkiln("import", first.folder / "job.bundle")
    node.opkiln(*check)
    assert node.serve(*JOB)["kernels"] == first.kernels
    assert {jit: compiles for jit, (_, compiles) in node.jit_counts().items()} == dict.fromkeys(
        COMPILES, 0
    )


def test_another_environment_with_a_toolchain_compiles_nothing(first, tmp_path, team):
    node = Server(tmp_path, **team)
    kernels = node.serve("tilelang:1", "tvm_ffi")["kernels"]
    assert kernels.items() <= first.kernels.items()
    assert node.jit_counts() == {"tilelang": (3, 0), "tvm-ffi": (1, 0)}


SQUARE = """
    from tvm_ffi import cpp
    source = "#include <factor.h>\\nint64_t scale(int64_t x) { return FACTOR * x; }"
    options = {"functions": "scale", "extra_include_paths": ["include"]}
    print(cpp.load_inline("scale", cpp_sources=source, **options).scale(7))
"""


def scale(node, factor, **options):
    node.write("include/factor.h", f"#define FACTOR {factor}\n")
    return node.opkiln("run", "--", sys.executable, node.write("scale.py", SQUARE), **options)


def test_with_no_compiler_a_changed_header_is_a_miss_that_names_it(first, tmp_path, team):
    assert scale(first, 3).stdout == "21\n"
    first.opkiln("prewarm", "--file", "job.toml")
    node = Server(tmp_path, has_toolchain=False, **team)
    said = scale(node, 4, status=1).stderr
    assert "header factor.h changed" in said and "has no toolchain" in said
    assert "header factor.h changed" in node.opkiln("explain", "--jits", status=1).stdout
    assert scale(node, 3).stdout == "21\n"


def test_a_header_that_is_replaced_by_an_older_file_is_compiled_again(tmp_path):
    node = Server(tmp_path)
    assert scale(node, 5).stdout == "35\n"
    os.utime(node.write("include/factor.h", "#define FACTOR 6\n"), (1e9, 1e9))
    again = "run", "--", sys.executable, "scale.py"
    assert node.opkiln(*again).stdout == "42\n"
    counts = node.jit_counts()
    assert node.opkiln(*again).stdout == "42\n" and node.jit_counts() == counts


def test_compilers_are_made_up_only_where_the_cache_has_their_work(first, tmp_path, team):
    asking = "run", "--", "sh", "-c", "nvcc --version && g++ -dumpmachine"
    node = Server(tmp_path, has_toolchain=False)
    assert "not found" in node.opkiln(*asking, status=127).stderr
    assert node.opkiln(*asking, **team).stdout == first.opkiln(*asking).stdout
    said = node.opkiln("run", "--", "gcc", node.write("own.c", ""), status=127, **team).stderr
    assert "gcc is not installed" in said


def test_a_new_list_is_warned_of_what_a_jit_has_kept(first):
    said = first.opkiln("run", "--", "true", OPKILN_RECORD="new.toml").stderr
    assert "set FLASHINFER_WORKSPACE_BASE to an empty folder" in said


def test_the_manuals_serving_image(first, tmp_path, keys, team, marked_samples):
    """A part of the job stands for the server."""
    recording, serving = marked_samples
    builder = Server(tmp_path / "builder", **team, OPKILN_SIGNING_KEY=keys / "team.key")
    replica = Server(tmp_path / "replica", has_toolchain=False, **team)
    for node in (builder, replica):
        node.script("bin/vllm", f"exec python {SCRIPTS}/serving.py tvm_ffi triton")
    follow(builder, [recording])
    replica.write("serving.toml", (builder.folder / "serving.toml").read_text())
    follow(replica, [serving])
    assert replica.jit_counts() == {"triton": (2, 0), "tvm-ffi": (1, 0)}


def test_a_list_and_bundle_of_version_1_serve(node):
    fixtures = Path(__file__).parent / "fixtures/v1"
    node.env["OPKILN_TRUSTED_KEYS"] = str(fixtures / "jits.pub")
    node.opkiln("import", fixtures / "jits.bundle")
    report = node.report("prewarm", "--file", fixtures / "jits.toml", "--check")
    assert "missing" not in str(report) and "tvm-ffi" in str(report)
