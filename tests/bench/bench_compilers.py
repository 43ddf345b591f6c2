"""Triton and Inductor under `opkiln run`, against the same jobs with their own caches."""

import itertools
import tempfile
from pathlib import Path

from harness import duration, interleave, report
from support.jit_jobs import run, start, together
from support.node import Node

RANKS, KERNELS = 8, 20


def ranks(make_node):
    for name, hooks in (("opkiln", True), ("Triton alone", False)):
        node = make_node()
        jobs = [start(node, "kernels.py", KERNELS, "--together", hooks=hooks) for _ in range(RANKS)]
        done = together(jobs)
        compiles, seconds = (
            sum(job["compiles"] for job in done),
            max(job["seconds"] for job in done),
        )
        print(
            f"{RANKS} ranks, {KERNELS} kernels, {name}: {compiles} compiles in {duration(seconds)}"
        )


def second_node(make_node, team, case, job, target):
    run(make_node(**team, OPKILN_SIGNING_KEY=team["OPKILN_TRUSTED_KEYS"].with_suffix(".key")), *job)

    def served():
        node = make_node(**team)
        seconds = run(node, *job)["seconds"]
        assert node.stats()["compiles"] == 0
        return seconds

    contenders = {"ours": served, "cold": lambda: run(make_node(), *job, hooks=False)["seconds"]}
    taken = interleave(contenders, 3, warmup=0)
    report(f"{case}, second node", taken["ours"], "cold", taken["cold"], target)


def warm_hit(node):
    def hit(hooks):
        return lambda: run(node, "kernels.py", 1, "--hits", 300, hooks=hooks)["hit"]

    taken = interleave({"ours": hit(True), "theirs": hit(False)}, 3)
    verdict = "met" if taken["ours"] - taken["theirs"] <= 1e-3 else "MISSED"
    print(
        f"a warm Triton hit: {duration(taken['ours'])}, its file cache {duration(taken['theirs'])}"
        f" (target within 1 ms: {verdict})"
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, numbers, nodes = Path(name), itertools.count(), []

        def make_node(**variables):
            nodes.append(Node(folder / f"node{next(numbers)}", **variables))
            return nodes[-1]

        make_node().opkiln("keygen", folder / "team")
        (folder / "shared").mkdir()
        team = {
            "OPKILN_REMOTE": (folder / "shared").as_uri(),
            "OPKILN_TRUSTED_KEYS": folder / "team.pub",
        }
        ranks(make_node)
        second_node(make_node, team, f"{KERNELS} Triton kernels", ("kernels.py", KERNELS), 10)
        warm_hit(make_node())
        second_node(make_node, team, "torch.compile of a small model", ("model.py",), 2.5)
        for node in nodes:
            node.stop()


main()
