"""A deferred function gets every argument that its first call was given."""

import subprocess
from pathlib import Path

import pytest
from opkiln._native import cpu_features
from support.toolchains import ROOT

FOLDER = Path(__file__).parent / "trampoline"
MACHINES = {
    "x86-64 without XSAVE": ("x86_64", [], ["qemu-x86_64", "-cpu", "Nehalem"]),
    "AVX": ("x86_64", ["-mavx"], ["qemu-x86_64", "-cpu", "Haswell"]),
    "AArch64": ("aarch64", [], ["qemu-aarch64"]),
    # QEMU has no AVX-512.
    **({"AVX-512": ("x86_64", ["-mavx512f"], [])} if "avx512f" in cpu_features() else {}),
}


@pytest.mark.parametrize("processor, flags, emulator", MACHINES.values(), ids=list(MACHINES))
def test_arguments_survive_a_first_call(tmp_path, processor, flags, emulator):
    command = ["clang++-19", f"--target={processor}-linux-gnu", *flags, "-O1", "-static"]
    command += ["-nostdlib", "-fno-exceptions", "-fuse-ld=lld", f"-I{ROOT}/client/lazy"]
    sources = [FOLDER / "harness.cpp", FOLDER / "stubs.S"]
    subprocess.run([*command, *sources, "-o", tmp_path / "harness"], check=True)
    assert subprocess.run([*emulator, tmp_path / "harness"]).returncode == 42
