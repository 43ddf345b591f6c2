import contextlib
import os
import pty
import re
import subprocess

import pytest
from prewarm.ops import OLDEST_CPU, TASKS, states, write_op
from support import toolchains
from support.node import COMMAND


def test_check_then_prewarm_then_nothing_left_to_do(node, op):
    matrix = ["prewarm", op, "--arch", "8.0,9.0", "--cpu", "x86-64-v3,armv8-a"]
    assert states(node.report(*matrix, "--check", status=1)) == {"missing": 3}
    assert node.stats()["compiles"] == 0
    assert states(node.report(*matrix, MAX_JOBS=4)) == {"built": 13}
    assert states(node.report(*matrix)) == {"cached": 13}
    lines = node.opkiln(*matrix, "--check").stdout.splitlines()
    assert len(lines) == 13 and all(re.fullmatch(r"cached: op .* \(.+\)", line) for line in lines)
    assert node.stats()["compiles"] == 13
    missing = node.opkiln("prewarm", op, "--arch=7.5", "--check", status=1).stdout
    assert "missing: op fill<float,2> for sm_75 (" in missing


def test_one_cubin_is_built_once_whatever_it_serves(node):
    op = write_op(node, "fill<float,1>")
    # This NVRTC knows neither GPU, so both get the same PTX.
    matrix = ["--arch=10.0;12.0", "--cuda=12.4,11.8,13.0"]
    nvrtc = toolchains.nvrtc("11.8")
    report = node.report("prewarm", op, op, *matrix, OPKILN_NVRTC=nvrtc, MAX_JOBS=8)
    assert states(report) == {"built": 4, "cached": 10}
    assert node.stats()["compiles"] == 4


def test_each_failure_is_named_and_the_rest_is_built(node):
    op = write_op(node, "fill<{float,nonsense},1>")
    broken = node.write("broken.cpp", 'extern "C" int f() { return absent; }')
    result = node.opkiln("prewarm", broken, "./gone.cpp", op, "--arch=9.0", status=1)
    failed = re.findall(r"^failed: (.*?) (?:for |\()", result.stderr, re.MULTILINE)
    assert sorted(failed) == ["./gone.cpp", "broken.cpp", "op fill<nonsense,1>"]
    assert result.stdout.count("built: ") == 4


def test_a_cause_that_many_kernels_share_is_printed_once(node, op):
    nvrtc = toolchains.nvrtc("13.0")
    result = node.opkiln("prewarm", op, "--arch=8.0", "--cuda=12.4", status=1, OPKILN_NVRTC=nvrtc)
    assert result.stderr.count("failed: ") > 1
    assert result.stderr.count("needs a driver for") == 1


def test_a_store_too_small_for_the_matrix_fails(node, op):
    report = node.report("prewarm", op, "--arch=9.0", OPKILN_MAX_SIZE="1K", status=1)
    assert any("OPKILN_MAX_SIZE" in each["detail"] for each in report if each["state"] == "failed")


def test_a_failed_upload_is_in_the_report(node, op, team):
    (node.folder / "shared").rmdir()
    node.write("shared", "a file where the folder should be")
    report = node.report("prewarm", op / "host.cpp", status=1, **team)
    assert states(report) == {"built": 1, "failed": 1}
    assert "cannot upload host.cpp" in report[1]["detail"]


def test_without_a_gpu_the_kernels_wait_for_an_architecture(node, op):
    variables = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": None}
    assert "no --arch" in node.opkiln("prewarm", op, **variables).stderr
    assert "--arch" in node.opkiln("prewarm", op, "--cuda=12.4", status=2, **variables).stderr
    assert "--arch" in node.opkiln("prewarm", op, "--kernel=f<1>", status=1, **variables).stderr
    variables["TORCH_CUDA_ARCH_LIST"] = "8.6"
    assert "for sm_86" in node.opkiln("prewarm", op, "--check", status=1, **variables).stdout


def test_a_terminal_gets_a_bar_and_a_summary(node, op):
    screen, terminal = pty.openpty()
    command = [COMMAND, "prewarm", op, "--arch=9.0"]
    process = subprocess.Popen(command, env={**node.env, "TERM": "xterm"}, stdout=terminal)
    os.close(terminal)
    shown = ""
    with contextlib.suppress(OSError), open(screen, "rb", 0) as output:
        while piece := output.read(4096):
            shown += piece.decode()
    assert process.wait() == 0
    assert f"[{'#' * 24}] {TASKS}/{TASKS} op" in shown
    assert re.search(rf"\r\x1b\[K{TASKS} built in [\d.]+ s\. The GPU code .*\r\n$", shown)
    assert shown.count("\n") == 1


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--shard=3/3", "from 0 to N-1"),
        ("--shard=1", "I/N"),
        ("--shard=$(JOB_COMPLETION_INDEX)/4", "I/N"),
        ("--wait=soon", "seconds"),
        ("--arch=9.x", "9.x"),
        ("--cpu=,", "empty"),
        (f"--cpu={OLDEST_CPU}+turbo", "'turbo'"),
    ],
)
def test_wrong_usage(node, argument, words):
    assert words in node.opkiln("prewarm", "cpu_adam", argument, status=2).stderr
