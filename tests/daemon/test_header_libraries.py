"""Real header libraries, in folders of the user's, are cached like any other header."""

import shutil

import pytest
from support import toolchains

pytestmark = pytest.mark.extended

USES = {
    "fmt": ("#define FMT_HEADER_ONLY\n#include <fmt/format.h>", 'fmt::format("{:5}", 1).size()'),
    "eigen3/Eigen": ("#include <Eigen/Core>", "Eigen::Vector2i(2, 3).sum()"),
    "cccl": ("#include <cuda/std/array>", "cuda::std::array<int, 5>().size()"),
}


@pytest.mark.parametrize("library", USES)
def test_host_code(kiln, capfd, library):
    head, five = USES[library]
    op = kiln.op(five, head=head)
    if library == "cccl":
        folder = toolchains.nvcc().parents[1] / "include/cccl"
    else:
        copy = kiln.node.folder / "third_party" / library.rpartition("/")[2]
        folder = shutil.copytree(f"/usr/include/{library}", copy).parent
    assert kiln.value(op, include_dirs=[folder], flags=["-O0"]) == 5
    assert kiln.value(op, {"OPKILN_VERBOSE": 1}, include_dirs=[folder], flags=["-O0"]) == 5
    assert kiln.compiles() == 1
    assert "running" not in capfd.readouterr().err, "a hit needs no preprocessor"


def test_device_code_with_a_cccl_of_the_users(node):
    cccl = toolchains.nvcc().parents[1] / "include/cccl"
    text = "#include <cuda/std/array>\n__global__ void k(int* x) { *x = cuda::std::array{5}[0]; }"
    command = ["prewarm", node.write("k.cu", text), "--include", cccl, "--arch", "9.0"]
    for state in ("built", "cached"):
        report = node.report(*command, OPKILN_NVRTC=toolchains.nvrtc("13.0"))
        assert [row["state"] for row in report] == [state] * 2
