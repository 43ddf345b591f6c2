"""A command gives the same through the launcher as without it, whatever came before."""

import os
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from support import toolchains
from support.random_builds import Project, outcome

pytestmark = pytest.mark.extended

# Compilers, the endings of their sources, and how many steps a project of each takes.
KINDS = [("gcc", "c", 25)] * 2 + [("clang-19", "c", 12), ("nvcc", "cpp", 12)]
KINDS += [("gcc", "c", 25)] * 6
CUDA = ("nvcc", "cu", 2)


def without_extra_headers(ours, theirs):
    """With -MMD, the launcher also lists a system header that one of the user's folders holds."""
    for name, rules in ours[2].items():
        if isinstance(rules, dict) and name in theirs[2]:
            for target in rules:
                rules[target] &= theirs[2][name].get(target, set())
    return ours


def shown(result):
    status, said, files = result
    return (
        status,
        said,
        {name: hash(it) if isinstance(it, bytes) else it for name, it in files.items()},
    )


def compare(builder, first_seed, rounds):
    nvcc = toolchains.nvcc()
    environment = {name: value for name, value in builder.env.items() if value is not None}
    environment.update(PATH=f"{nvcc.parent}:/usr/bin:/bin", OPKILN_NVCC=str(nvcc))
    launchers = Path(builder.under_run("printenv", "PATH", **environment).stdout.split(":")[0])
    statuses, seed, wrong = Counter(), first_seed, []
    while statuses.total() < rounds:
        compiler, ending, steps = CUDA if seed % 50 == 49 else KINDS[seed % len(KINDS)]
        project = Project(Random(seed), builder.folder / "project", compiler, ending)
        history = []
        for _ in range(steps):
            words, folder, variables = project.command()
            command = words, folder, {**environment, **variables}
            theirs = outcome(shutil.which(compiler, path=environment["PATH"]), *command)
            ours = outcome(launchers / compiler, *command)
            ours = without_extra_headers(ours, theirs) if "-MMD" in words else ours
            if ours != theirs:
                wrong.append(seed)
                print(f"seed {seed}: {compiler} {words} in {folder}, {variables}, after {history}")
                print(f"  ours:   {shown(ours)}\n  theirs: {shown(theirs)}")
                break
            statuses[theirs[0] == 0] += 1
            history.append(project.step())
        shutil.rmtree(builder.folder / "project")
        seed += 1
    compiles, hits = builder.counts()
    print(
        f"{statuses.total()} rounds: {statuses[True]} succeeded, {hits} hits, {compiles} compiles"
    )
    assert not wrong
    assert hits > rounds / 10 and statuses[True] > rounds / 2


def test_a_few_rounds(builder):
    compare(builder, 0, 99)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_5000_rounds(builder):
    compare(builder, int(os.environ.get("TEST_SEED", "0")), 5000)
