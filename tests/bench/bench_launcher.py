"""The launcher on a hit against ccache's direct mode, and on a miss against the bare compiler."""

import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from harness import interleave, report, timed
from opkiln._system.torch_build import find_torch
from support import toolchains
from support.node import Node

TORCH = find_torch(sys.path).folder / "include"
FOR_TORCH = ["-std=c++20", f"-I{TORCH}", f"-I{TORCH}/torch/csrc/api/include"]
FOR_TORCH += [f"-I{sysconfig.get_path('include')}"]
# Each case's compiler and flags, its source, and how many misses are timed.
CASES = {
    "a C file of one line": (["gcc"], "tiny.c", "#include <stdio.h>\nint f() { return EDIT; }", 21),
    "C++ with <regex>": (
        ["g++"],
        "text.cpp",
        '#include <regex>\nint f(char* s) { return EDIT + std::regex_match(s, std::regex("a*")); }',
        5,
    ),
    "CUDA with CUB": (
        ["nvcc", "-arch=sm_90"],
        "sum.cu",
        "#include <cub/cub.cuh>\n__global__ void f(int* x) { *x = EDIT; }",
        5,
    ),
    "C++ with torch/extension.h": (
        ["g++", *FOR_TORCH],
        "ext.cpp",
        "#include <torch/extension.h>\ntorch::Tensor f(torch::Tensor x) { return x * EDIT; }",
        3,
    ),
}


def compare(node, launchers, case):
    (compiler, *flags), name, text, rounds = CASES[case]
    node.write(name, text + "\n")
    time.sleep(2)  # Both caches distrust a file that is newer.
    numbers = itertools.count(1)

    def contender(*start, edits=False):
        def compile_it():
            macro = f"-DEDIT={next(numbers) if edits else 0}"
            command = [*start, *flags, macro, "-O2", "-MD", "-c", name, "-o", "out.o"]
            subprocess.run(command, cwd=node.folder, env=node.env, check=True)

        return timed(compile_it)

    hits = {"ours": contender(launchers / compiler), "ccache": contender("ccache", compiler)}
    taken = interleave(hits, 41, warmup=3)
    report(f"hit, {case}", taken["ours"], "ccache", taken["ccache"], 1)
    misses = {
        "ours": contender(launchers / compiler, edits=True),
        "bare": contender(compiler, edits=True),
    }
    taken = interleave(misses, rounds, warmup=0)
    report(f"miss, {case}", taken["ours"], "the compiler", taken["bare"], 1 / 1.05)


def main():
    home = toolchains.nvcc().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        node = Node(
            folder,
            PATH=f"{home}/bin:/usr/bin:/bin",
            OPKILN_NVCC=str(home / "bin/nvcc"),
            CCACHE_DIR=f"{folder}/ccache",
            CCACHE_INODECACHE="1",
            OPKILN_IDLE_TIMEOUT="600",
        )
        launchers = Path(node.opkiln("run", "printenv", "PATH").stdout.split(os.pathsep)[0])
        for case in CASES:
            compare(node, launchers, case)
        stats = dict(map(str.split, node.run("ccache", "--print-stats").stdout.splitlines()))
        assert int(stats["direct_cache_hit"]) >= 41 * len(CASES), "ccache did not hit directly"
        node.stop()


main()
