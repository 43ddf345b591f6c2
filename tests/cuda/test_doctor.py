import json

from support import toolchains
from support.driver import environment


def problems(node, **variables):
    return "\n".join(node.report("doctor", status=1, **variables)["problems"])


def test_a_machine_without_a_gpu_is_healthy_and_left_as_it_was(node):
    report = node.report("doctor", CUDA_VISIBLE_DEVICES="")
    assert report["problems"] == []
    assert report["cuda"]["gpus"] == []
    assert report["cuda"]["no_gpu_because"]
    assert report["cpu"]["target"].startswith(("x86-64", "armv8"))
    assert report["store"]["folder"] == str(node.store)
    assert report["store"]["daemon_pid"] is None
    assert not node.store.exists()


def test_driver_gpu_choice_and_toolchains_are_shown_apart(node):
    pinned = {"OPKILN_NVRTC": toolchains.nvrtc("11.8"), "OPKILN_NVCC": toolchains.nvcc()}
    text = node.opkiln("doctor", **pinned, **environment("12.0", "12.8")).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert any(line.startswith("driver for CUDA 12.8") for line in lines)
    assert f"NVRTC 11.8 {pinned['OPKILN_NVRTC']} (OPKILN_NVRTC)" in lines
    assert f"nvcc 13.0 {pinned['OPKILN_NVCC']} (OPKILN_NVCC)" in lines
    assert "compute_90 by NVRTC 11.8 (OPKILN_NVRTC): it cannot build for 12.0" in text
    assert lines[-1] == "No problems found."


def test_no_secret_is_shown(node):
    secrets = {
        "OPKILN_REMOTE": "https://team:hunter2@cache.invalid/ops?signature=hunter2",
        "OPKILN_REMOTE_TOKEN": "hunter2",
        "AWS_SECRET_ACCESS_KEY": "hunter2",
    }
    for arguments in ([], ["--json"]):
        result = node.opkiln("doctor", *arguments, status=1, **secrets)
        assert "hunter2" not in result.stdout + result.stderr
        assert "cache.invalid/ops" in result.stdout
    assert "OPKILN_TRUSTED_KEYS" in json.loads(result.stdout)["problems"][0]


def test_a_wrong_setting_is_one_finding_and_the_rest_is_still_examined(node):
    report = node.report("doctor", status=1, OPKILN_MAX_SIZE="lots")
    (problem,) = report["problems"]
    assert "OPKILN_MAX_SIZE" in problem
    assert report["cuda"]["toolchains"]


def test_each_fault_comes_with_its_remedy(node):
    file = node.write("file", "")
    assert "OPKILN_CACHE_DIR" in problems(node, OPKILN_CACHE_DIR=file / "store")
    assert "OPKILN_SIGNING_KEY" in problems(node, OPKILN_SIGNING_KEY="absent.key")
    assert "CXX is no-such-g++" in problems(node, CXX="no-such-g++")


def test_it_leads_with_torch_and_says_when_pip_cannot_build(node):
    node.write("torch/version.py", "__version__ = '2.1.0'\ncuda = '12.1'\n")
    variables = {"PYTHONPATH": node.folder, "CUDA_HOME": toolchains.nvcc().parents[1]}
    text = node.opkiln("doctor", **variables).stdout
    assert text.split()[:3] == ["PyTorch", "version", "2.1.0"]
    assert "torch is for CUDA 12.1, and would take nvcc 13.0" in text
    assert "opkiln toolkit install" in text and "sse4" not in text

    def warning(**more):
        return node.report("doctor", **{**variables, **more})["torch"]["pip_builds_fail_because"]

    assert "has no bin/nvcc" in warning(CUDA_HOME=node.folder)
    node.write("torch/version.py", "__version__ = '2.9.0'\ncuda = '13.0'\n")
    assert warning() == ""
    gcc = node.write("gcc", '#!/bin/sh\nexec gcc -U__GNUC__ -D__GNUC__=99 "$@"\n')
    gcc.chmod(0o755)
    assert f"does not support {gcc} (unsupported GNU version" in warning(CC=gcc)
