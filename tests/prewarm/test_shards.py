import subprocess

import pytest
from prewarm.ops import TASKS, built
from support.node import COMMAND

STEP = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 3}


def start_shards(make_node, team, shards, *arguments):
    return [
        make_node(**team).start(COMMAND, "prewarm", f"--shard={shard}", *arguments)
        for shard in shards
    ]


def test_a_shard_that_starts_late_is_waited_for(make_node, op, team):
    (early,) = start_shards(make_node, team, ["0/2"], op, "--arch=9.0")
    with pytest.raises(subprocess.TimeoutExpired):
        early.wait(1)
    (late,) = start_shards(make_node, team, ["1/2"], op, "--arch=9.0")
    outputs = [shard.communicate()[0] for shard in (early, late)]
    assert [len(output.splitlines()) for output in outputs] == [TASKS] * 2
    assert all(map(built, outputs)) and len(built("".join(outputs))) == TASKS


def test_the_only_survivor_builds_everything(make_node, op, team):
    (shard,) = start_shards(make_node, team, ["2/5"], op, "--arch=9.0", "--wait=0.1")
    assert len(built(shard.communicate()[0])) == TASKS and shard.returncode == 0


def test_a_broken_op_fails_every_shard(make_node, node, team):
    broken = node.write("broken.cpp", 'extern "C" int f() { return absent; }')
    for shard in start_shards(make_node, team, ["0/2", "1/2"], broken, "--wait=0.2"):
        assert "undeclared identifier 'absent'" in shard.communicate()[1]
        assert shard.returncode == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"JOB_COMPLETION_INDEX": 1},
        {**STEP, "SLURM_STEP_ID": None, "SLURM_NTASKS": 3},
        {**STEP, "SLURM_STEP_ID": 4294967290},
    ],
)
def test_outside_a_step_nothing_is_inferred(node, op, team, variables):
    cpus = "--cpu=x86-64,x86-64-v2,x86-64-v3,armv8-a"
    result = node.opkiln("prewarm", op / "host.cpp", cpus, "--wait=0", **team, **variables)
    assert len(built(result.stdout)) == 4 and result.stderr.startswith("4 built in")


def test_without_a_team_store_a_step_says_so_and_a_named_shard_is_refused(node, op):
    result = node.opkiln("prewarm", op / "host.cpp", **STEP)
    assert built(result.stdout) and "each node builds" in result.stderr
    assert "OPKILN_REMOTE" in node.opkiln("prewarm", op, "--shard=0/2", status=2).stderr
