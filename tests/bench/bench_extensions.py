"""opkiln.torch.load against torch.utils.cpp_extension.load, each in a new process that has
imported torch. Cold builds take most of a minute each, so they are timed once."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import duration, interleave, report

SOURCE = """#include <torch/extension.h>
#include "factor.h"
torch::Tensor scale(torch::Tensor x) { return x * FACTOR; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", scale); }
"""
LOAD = """
import importlib, json, sys, time, torch
loader, name, factor = sys.argv[1:]
start = time.perf_counter()
load = importlib.import_module(loader).load
imported = time.perf_counter()
module = load(name, ["scale.cpp"])
end = time.perf_counter()
assert module.scale(torch.ones(1)).item() == int(factor)
print(json.dumps({"call": end - imported, "whole": end - start}))
"""
OURS, TORCHS = "opkiln.torch", "torch.utils.cpp_extension"


class Checkouts:
    def __init__(self, folder):
        self.folder, self.numbers = Path(folder), itertools.count()
        # ccache at its best: it hits from other folders, and a miss runs no extra preprocessor.
        self.env = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CCACHE_DIR": f"{folder}/ccache",
            "CCACHE_BASEDIR": folder,
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_DEPEND": "1",
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def new(self, factor):
        checkout = self.folder / str(next(self.numbers))
        checkout.mkdir()
        (checkout / "scale.cpp").write_text(SOURCE)
        (checkout / "factor.h").write_text(f"#define FACTOR {factor}\n")
        return checkout

    def load(self, loader, checkout, factor):
        command = [sys.executable, "-c", LOAD, loader, f"scale{factor}", str(factor)]
        env = {**self.env, "TORCH_EXTENSIONS_DIR": str(checkout / "build")}
        return json.loads(subprocess.check_output(command, cwd=checkout, env=env))

    def ccache_misses(self):
        lines = subprocess.check_output(["ccache", "--print-stats"], env=self.env, text=True)
        return int(dict(line.split() for line in lines.splitlines())["cache_miss"])


def compare_warm(case, peer, checkouts, checkout, target):
    wholes = {OURS: [], TORCHS: []}

    def contender(loader):
        def measure():
            times = checkouts.load(loader, checkout(), 3)
            wholes[loader].append(times["whole"])
            return times["call"]

        return measure

    times = interleave({loader: contender(loader) for loader in wholes}, rounds=5, warmup=0)
    report(case, times[OURS], peer, times[TORCHS], target(times[TORCHS]))
    ours, theirs = (sorted(wholes[loader])[2] for loader in wholes)
    report("  with the loader's import", ours, peer, theirs, target(theirs))


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkouts = Checkouts(folder)
        home = checkouts.new(3)
        first = checkouts.load(OURS, checkouts.new(2), 2)["call"]
        theirs = checkouts.load(TORCHS, home, 3)["call"]
        second = checkouts.load(OURS, home, 3)["call"]
        report("the first extension, which precompiles torch", first, "cpp_extension", theirs)
        report("a new extension after that", second, "cpp_extension", theirs, target=3)
        compare_warm("warm load", "cpp_extension", checkouts, lambda: home, lambda _: 3)
        print(f"The next target is 50x, or {duration(0.01)}.")
        compare_warm(
            "from a second checkout",
            "cpp_extension with a ccache hit",
            checkouts,
            lambda: checkouts.new(3),
            lambda peer: min(50, peer / 0.01),
        )
        assert checkouts.ccache_misses() == 1, "ccache did not hit, or torch did not use it"


main()
