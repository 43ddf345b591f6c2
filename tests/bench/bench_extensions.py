"""opkiln.torch.load against torch.utils.cpp_extension.load, each in a new process that has
imported torch. Builds take half a minute each, so few are timed."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import interleave, report
from support.node import COMMAND

SOURCE = """#include <torch/extension.h>
#include "factor.h"
torch::Tensor scale(torch::Tensor x) { return x * FACTOR; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", scale); }
"""
LOAD = """
import importlib, json, os, sys, time, torch
loader, name, factor = sys.argv[1:]
start = time.perf_counter()
load = importlib.import_module(loader).load
imported, cpu = time.perf_counter(), sum(os.times()[:4])
module = load(name, ["scale.cpp"])
end, cpu = time.perf_counter(), sum(os.times()[:4]) - cpu
assert module.scale(torch.ones(1)).item() == int(factor)
print(json.dumps({"call": end - imported, "whole": end - start, "cpu": cpu}))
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
        # In a shared folder, ninja would link again whenever opkiln had put its library there.
        env = {**self.env, "TORCH_EXTENSIONS_DIR": str(checkout / loader)}
        return json.loads(subprocess.check_output(command, cwd=checkout, env=env))

    def ccache_misses(self):
        lines = subprocess.check_output(["ccache", "--print-stats"], env=self.env, text=True)
        return int(dict(line.split() for line in lines.splitlines())["cache_miss"])


def daemon_cpu_seconds():
    """With those of the compilers that it has run."""
    status = subprocess.run([COMMAND, "daemon", "status", "--json"], capture_output=True).stdout
    if not (pid := json.loads(status).get("pid")):
        return 0
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def compare_builds(checkouts):
    """In CPU time. Each new extension has a name and a source of its own."""
    homes, factors, edits = {}, {}, itertools.count()

    def build(loader, is_new):
        if is_new:
            factors[loader] = 4 + next(edits)
            homes[loader] = checkouts.new(factors[loader])
        (homes[loader] / "scale.cpp").write_text(f"{SOURCE}int edit = {next(edits)};\n")
        before = daemon_cpu_seconds()
        own = checkouts.load(loader, homes[loader], factors[loader])["cpu"]
        return own + (daemon_cpu_seconds() - before if loader == OURS else 0)

    def compare(case, is_new, rounds, target):
        builds = {each: lambda it=each: build(it, is_new) for each in (OURS, TORCHS)}
        taken = interleave(builds, rounds, warmup=0)
        report(case, taken[OURS], "cpp_extension", taken[TORCHS], target)

    compare("the first build, which makes the header", True, 1, None)
    compare("a new extension", True, 1, 4)
    compare("an edit", False, 2, 5)


def compare_warm(case, peer, checkouts, checkout, target):
    wholes = {OURS: [], TORCHS: []}

    def contender(loader):
        def measure():
            times = checkouts.load(loader, checkout(), 3)
            wholes[loader].append(times["whole"])
            return times["call"]

        return measure

    times = interleave({loader: contender(loader) for loader in wholes}, rounds=9)
    report(case, times[OURS], peer, times[TORCHS], target)
    ours, theirs = (statistics.median(wholes[loader][1:]) for loader in wholes)
    report("  with the loader's import", ours, peer, theirs)


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkouts = Checkouts(folder)
        compare_builds(checkouts)
        home = checkouts.new(3)
        # ccache rewrites the depfile's paths, after which ninja never finds its work done.
        checkouts.env["CCACHE_DISABLE"] = "1"
        compare_warm("warm load", "cpp_extension", checkouts, lambda: home, 4)
        del checkouts.env["CCACHE_DISABLE"]
        checkouts.load(TORCHS, checkouts.new(3), 3)
        misses = checkouts.ccache_misses()
        peer = "cpp_extension with a ccache hit"
        compare_warm("from a second checkout", peer, checkouts, lambda: checkouts.new(3), 50)
        assert checkouts.ccache_misses() == misses, "ccache did not hit, or torch did not use it"


main()
