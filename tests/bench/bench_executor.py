"""An extension of many slow sources on three Slurm or Ray nodes, against a perfect schedule."""

import tempfile
from pathlib import Path

from harness import report, timed
from prewarm.cluster import CORES, NODES, Submitter
from prewarm.ray_cluster import RayCluster
from prewarm.slurm import Cluster
from support.extensions import Project, source

UNITS, SECONDS = 72, 5


def show(cluster, case, allocation=()):
    user = Submitter(cluster)
    project = Project(user)
    names = [project.write(f"part{n}.cpp", f"int part{n};") for n in range(1, UNITS)]
    command = project.command(project.write("main.cpp", source(42)), *names)
    taken = timed(lambda: user.run(*allocation, *command, BEFORE_COMPILE=f"sleep {SECONDS}"))()
    user.stop()
    assert len(user.places()) == UNITS and "here" not in user.places()
    ideal = UNITS * SECONDS / (CORES * len(NODES))
    report(f"{UNITS} units {case}, each once", taken, "the ideal", ideal, 1 / 1.25)


def main():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            show(cluster, "as Slurm jobs")
            whole = ["salloc", f"--nodes={len(NODES)}", f"--cpus-per-task={CORES}"]
            show(cluster, "in an allocation", whole)
        finally:
            cluster.stop()
    with tempfile.TemporaryDirectory() as folder:
        cluster = RayCluster(Path(folder))
        try:
            show(cluster, "as Ray tasks")
        finally:
            cluster.stop()


main()
