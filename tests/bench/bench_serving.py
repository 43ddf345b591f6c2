"""The JITs of inference servers on a second node with no toolchain, against their cold starts.

Imports are outside the timed part. Each side runs once, since a cold start takes minutes.
"""

import tempfile
from pathlib import Path

from harness import report
from support.jit_jobs import SCRIPTS
from support.node import Node
from support.serving import Server
from support.toolchains import ROOT

CASES = {
    "three FlashInfer modules": (["flashinfer:page:rope:cascade"], 50),
    "flash-attn 4 forward and backward, and two of quack's": (
        ["flash_attn", "quack:1024:4096"],
        30,
    ),
    "five TileLang kernels": (["tilelang:5"], None),
}
RANKS = 8


def seconds_of(done, parts):
    return sum(done["seconds"][part.partition(":")[0]] for part in parts)


def ranks(node):
    """Each has a home of its own, so that no JIT's own lock or cache helps."""
    rank = f"HOME=$PWD/home$rank python {SCRIPTS}/serving.py tilelang:1 quack:1024 tvm_ffi"
    script = f"for rank in $(seq {RANKS}); do {rank} & done; wait"
    node.opkiln("run", "--", "sh", "-c", script)
    counts = node.jit_counts()
    assert counts.keys() == {"tilelang", "cute", "tvm-ffi"}, counts
    print(f"{RANKS} ranks start cold, in hits and compiles: {counts}")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Node(folder).opkiln("keygen", "team")
        team = {"OPKILN_REMOTE": folder.joinpath("team").as_uri()}
        team["OPKILN_TRUSTED_KEYS"] = folder / "team.pub"
        job = [part for parts, _ in CASES.values() for part in parts]
        # FlashInfer links with a driver library, and only opkiln would supply a stub.
        cold = Server(folder / "cold", LIBRARY_PATH=ROOT / "build/simulator").serve(
            *job, hooks=False
        )
        first = Server(folder / "first", **team, OPKILN_SIGNING_KEY=folder / "team.key")
        built = first.serve(*job, OPKILN_RECORD="job.toml")
        first.opkiln("prewarm", "--file", "job.toml")
        second = Server(folder / "second", has_toolchain=False, **team)
        served = second.serve(*job)
        assert served["kernels"] == built["kernels"]
        for case, (parts, target) in CASES.items():
            theirs = seconds_of(cold, parts)
            report(f"{case}, first node", seconds_of(built, parts), "cold", theirs)
            report(f"{case}, second node", seconds_of(served, parts), "cold", theirs, target)
        print(f"the second node, in hits and compiles: {second.jit_counts()}")
        ranks(Server(folder / "ranks"))


if __name__ == "__main__":
    main()
