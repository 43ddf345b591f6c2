"""All built-ins for one architecture: on three Slurm nodes together, then on one machine."""

import os
import sys
import tempfile
from pathlib import Path

from bench_load import TORCH_SCALE, TORCH_SOURCE, seconds
from harness import interleave, report, timed
from prewarm.slurm import SCRIPT, Cluster, nodes_under
from support.node import Node

MATRIX = ["--arch", "9.0"]


def show_slurm(folder):
    cluster = Cluster(folder / "slurm")
    try:
        cluster.login.opkiln("keygen", "team")
        key = {"OPKILN_SIGNING_KEY": cluster.folder / "team.key"}
        remote = (folder / "shared").as_uri()
        job = cluster.sbatch(SCRIPT, *MATRIX, stores=folder, OPKILN_REMOTE=remote, **key)
    finally:
        cluster.stop()
    assert job.returncode == 0, job.stdout
    nodes = nodes_under(folder, **key)
    compiles = [node.stats()["compiles"] for node in nodes]
    for node in nodes:
        node.opkiln("prewarm", *MATRIX, "--check")
    # Ops can share an artifact, so variants are counted by key and not by name.
    variants = len(list((folder / "shared/v1/keys").glob("*.0")))
    once = sum(compiles) == variants
    print(
        f"three Slurm nodes: {' + '.join(map(str, compiles))} compiles for {variants} variants"
        f" (target each once: {'met' if once else 'MISSED'})"
    )


def cold_prewarm():
    with tempfile.TemporaryDirectory() as folder:
        return timed(lambda: Node(folder).opkiln("prewarm", *MATRIX))()


def cold_extension():
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        node = Node(folder, TORCH_EXTENSIONS_DIR=folder, PATH=path)
        node.write("theirs.cpp", TORCH_SOURCE.format(2))
        return seconds(node, TORCH_SCALE)


def main():
    with tempfile.TemporaryDirectory() as folder:
        show_slurm(Path(folder))
    taken = interleave({"ours": cold_prewarm, "torch": cold_extension}, 1, warmup=0)
    report("all built-ins for sm_90", taken["ours"], "a three-line extension", taken["torch"], 1)


if __name__ == "__main__":
    main()
