import sys

from prewarm.cluster import NODES, Submitter
from prewarm.ops import TASKS, built, write_op
from prewarm.slurm import SCRIPT, nodes_under
from support.pages import ROOT, follow


def assert_filled(node, op, team):
    node.opkiln("prewarm", op, "--arch=9.0", "--check", **{**team, "OPKILN_REMOTE": None})


def test_three_nodes_compile_each_variant_once_and_all_end_up_with_all(cluster, op, team, tmp_path):
    job = cluster.sbatch(SCRIPT, op, "--arch=9.0", stores=tmp_path, **team)
    assert job.returncode == 0, job.stdout
    assert len(built(job.stdout)) == len(set(built(job.stdout))) == TASKS
    compiles = [node.stats()["compiles"] for node in nodes_under(tmp_path)]
    assert sum(compiles) == TASKS and min(compiles) > 0
    for node in nodes_under(tmp_path):
        assert_filled(node, op, team)


def test_the_others_build_what_a_dead_task_left(cluster, op, team, tmp_path):
    task = '[ "$SLURM_PROCID" != 1 ] || kill -9 $$; exec opkiln prewarm "$@"'
    srun = ["srun", "--nodes=3", "--kill-on-bad-exit=0", "sh", "-c", task, "sh"]
    step = cluster.run(*srun, op, "--arch=9.0", "--wait=4", status=None, STORES=tmp_path, **team)
    assert "what shard 1 has left" in step.stderr
    assert len(set(built(step.stdout))) == TASKS
    for node in nodes_under(tmp_path)[::2]:
        assert_filled(node, op, team)


def test_a_plain_batch_script_waits_for_nobody(cluster, node, op, team, tmp_path):
    script = node.write("plain", '#!/bin/sh\n#SBATCH --ntasks=3\nopkiln prewarm "$@"\n')
    job = cluster.sbatch(script, op, "--arch=9.0", "--wait=1", stores=tmp_path, **team)
    assert job.returncode == 0 and "has left" not in job.stdout, job.stdout
    assert len(built(job.stdout)) == TASKS


def test_a_command_in_an_interactive_shell_waits_for_nobody(cluster, op, team, tmp_path):
    shell = ["srun", "--nodes=2", "--pty", "sh", "-c", 'opkiln prewarm "$@"; true', "sh"]
    terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    step = cluster.run(*terminal, *shell, op, "--arch=9.0", "--wait=1", STORES=tmp_path, **team)
    assert f"{TASKS} built" in step.stdout and "has left" not in step.stdout, step.stdout


def test_the_manuals_slurm_commands(cluster, team, tmp_path, marked_samples):
    *files, prewarms, build = marked_samples
    login = cluster.login
    write_op(login).rename(login.folder / "my_op")
    (login.folder / "packaging").symlink_to(ROOT / "packaging")
    follow(login, [*files, prewarms], prefix=cluster.enter, STORES=tmp_path, **team)
    alone = {**team, "OPKILN_REMOTE": None}
    for node in nodes_under(tmp_path):
        node.opkiln("prewarm", "--file", login.folder / "ops.toml", "--check", **alone)

    user = Submitter(cluster)
    user.write("Makefile", "main.o:\n")
    user.write("main.cpp", "int main() {}")
    follow(user, [build], OPKILN_EXECUTOR=None)
    user.stop()
    (place,) = user.places()
    assert place in NODES
