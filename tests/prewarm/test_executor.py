"""Units as steps of a real Slurm, whose nodes cannot see the sources."""

import shutil
import signal
import sys
import time

import pytest
from prewarm.cluster import NODES, ON_A_NODE, Submitter
from prewarm.ops import TASKS, write_op
from support import toolchains
from support.extensions import Project, source
from support.node import COMMAND, wait_until


@pytest.fixture
def user(cluster):
    submitter = Submitter(cluster)
    yield submitter
    submitter.stop()
    wait_until(lambda: not cluster.jobs(), pause=0.2)


@pytest.fixture
def project(user):
    made = Project(user)
    made.write("main.cpp", source("base() + 2"))
    return made


def test_an_extensions_objects_are_built_on_nodes_and_signed_here(user, project, make_node):
    user.opkiln("keygen", "team")
    (user.folder / "shared").mkdir()
    team = {"OPKILN_REMOTE": (user.folder / "shared").as_uri()}
    names = [
        project.write(f"part{n}.cpp", f'#include "n.h"\nint p{n}() {{ return N; }}')
        for n in range(6)
    ]
    project.write("include/n.h", "#define N 1")
    options = {"cflags": ["-Iinclude", "-g"]}
    unsigned = 'test -z "$OPKILN_SIGNING_KEY$AWS_SECRET_ACCESS_KEY" || exit 1'
    secrets = {"OPKILN_SIGNING_KEY": "team.key", "AWS_SECRET_ACCESS_KEY": "secret"}
    env = {**team, **secrets, "BEFORE_COMPILE": f"{ON_A_NODE} {{ {unsigned}; }}"}
    assert project.answer("main.cpp", *names, env=env, **options) == 42
    assert len(user.places()) == 7 and set(user.places()) <= set(NODES)

    reader = make_node(**team, OPKILN_TRUSTED_KEYS=user.folder / "team.pub", OPKILN_NO_COMPILE=1)
    assert reader.run(*project.command("main.cpp", *names, **options)).stdout == "42\n"
    project.write("include/n.h", "#define N 2")
    project.answer("main.cpp", *names, **options)
    assert len(user.places()) == 13


@pytest.mark.parametrize("in_package", [False, True])
def test_a_command_gives_what_it_would_give_here(user, in_package):
    user.write("p/include/deep/a.h", "#include <deep/b.h>\nconst char* a = __FILE__;")
    user.write("p/system/deep/b.h", '#include "../../up.h"\n#include <cstdlib>\n')
    user.write("p/up.h", "int up;")
    user.write("p/forced.h", "int forced;")
    user.write("p/more/c.h", "int c;")
    text = '#include "deep/a.h"\n#include <c.h>\nconst char* m[] = {__FILE__, HOME};\nstatic int u;'
    folder = user.write("p/main.cpp", text).parent
    command = ["cc", user.env["CXX"], "-g", "-Wall", "-MD", f"-I{folder}/include", "-I/usr/include"]
    command += ["-isystem", "system", "-include", folder / "forced.h", f'-DHOME="{folder}"']
    results = []
    for executor in ("slurm", "local"):
        variables = {"OPKILN_EXECUTOR": executor, "CPATH": folder / "more"}
        variables.update(
            {"_OPKILN_PACKAGE": "p", "_OPKILN_PACKAGE_ROOT": folder} if in_package else {}
        )
        said = user.opkiln(*command, "-c", folder / "main.cpp", cwd=folder, **variables).stderr
        results.append([said, *((folder / name).read_bytes() for name in ("main.o", "main.d"))])
        user.opkiln("rm", "p" if in_package else "cc")
    assert user.places()[0] in NODES and user.places()[1:] == ["here"]
    assert results[0] == results[1] and "defined but not used" in results[0][0]


def test_compiles_that_are_put_off_go_to_nodes_at_the_link(user):
    folder = user.write("p/a.cpp", "int b(); int main() { return b(); }").parent
    user.write("p/b.cpp", "int b() { return 7; }")
    (user.folder / "placeholders/watched").mkdir(parents=True)
    options = {"_OPKILN_PACKAGE_ROOT": folder, "_OPKILN_PLACEHOLDERS": user.folder / "placeholders"}
    for name in ("a.cpp", "b.cpp"):
        command = ["cc", user.env["CXX"], f"-I{folder}/torch/include", "-c", name]
        user.opkiln(*command, cwd=folder, **options)
    assert (folder / "a.o").is_symlink()
    user.opkiln("cc", user.env["CXX"], "a.o", "b.o", "-o", "main", cwd=folder, **options)
    user.run(folder / "main", status=7)
    assert sum(place in NODES for place in user.places()) == 2


def test_nvcc_and_a_prewarms_kernels_are_compiled_on_nodes(user):
    user.write("include/n.h", "#define N 3")
    user.write("k.cu", '#include "n.h"\n__global__ void k(int* x) { *x = N; }')
    nvcc = toolchains.nvcc()
    command = ["cc", nvcc, f"-I{user.folder}/include", f"-I{nvcc.parents[1]}/include", "-c", "k.cu"]
    assert user.opkiln(*command, OPKILN_VERBOSE=1).stderr.count("a step ran on") == 1

    command = ["prewarm", write_op(user), "--arch=9.0"]
    said = user.opkiln(*command, OPKILN_VERBOSE=1).stderr
    assert said.count("a step ran on") == TASKS - 2, "all but the host code and the kernel list"
    images = {row["artifact"] for row in user.report("ls") if row["kind"] == "device"}
    user.opkiln("rm", "op")
    user.opkiln(*command, OPKILN_EXECUTOR="local")
    assert images == {row["artifact"] for row in user.report("ls") if row["kind"] == "device"}


def test_steps_share_an_allocation_and_ask_for_their_memory(user, project):
    names = [project.write(f"part{n}.cpp", f"int p{n};") for n in range(2)]
    log = user.cluster.folder / "compiles"
    # Each goes on only once all three are running.
    all_began = f'until [ "$(wc -l < {log})" = 3 ]; do sleep 0.1; done'
    asked = "squeue -hs -o%j | grep -c opkiln > steps; scontrol show step >> shown"
    # A remote compile gets only the variables that compilers read.
    slurm = " ".join(f"{it}={user.env[it]}" for it in ("SLURM_CONF", "LD_LIBRARY_PATH", "PATH"))
    hook = f"{ON_A_NODE} {all_began}; (cd {log.parent}; export {slurm}; {asked})"
    allocation = ["salloc", "--quiet", "--nodes=1", "--cpus-per-task=4"]
    result = user.run(*allocation, *project.command("main.cpp", *names), BEFORE_COMPILE=hook)
    assert result.stdout == "42\n" and len(set(user.places())) == 1 and "here" not in user.places()
    assert "mem=2G" in (log.parent / "shown").read_text()


def test_a_node_with_another_compiler_is_passed_over(user, project):
    for name in NODES[:2]:
        with open(user.cluster.folder / f"own-{name}/c++", "a") as compiler:
            compiler.write("# another build\n")
    assert project.answer("main.cpp") == 42
    assert user.places() == [NODES[2]]


def test_a_node_with_other_system_headers_is_not_believed(user, project):
    for place, number in [("own", 2), *((f"own-{name}", 7) for name in NODES)]:
        user.cluster.login.write(f"{place}/number.h", f"#define NUMBER {number}")
    header = f'"{user.cluster.folder}/own/number.h"'
    project.write("main.cpp", source("40 + NUMBER", header))
    result = user.run(*project.command("main.cpp"))
    assert result.stdout == "42\n" and "number.h changed" in result.stderr
    assert user.places()[0] in NODES and user.places()[1:] == ["here"]


def test_a_lost_step_is_tried_on_another_node(user, project):
    once = user.cluster.folder / f"{user.folder.name}.once"
    assert (
        project.answer("main.cpp", env={"BEFORE_COMPILE": f"mkdir {once} && kill -9 $PPID"}) == 42
    )
    first, second = user.places()
    assert first != second and "here" not in (first, second)


def test_an_error_is_this_machines_own(user, project):
    project.write("main.cpp", source("undeclared"))
    assert f"{project.folder}/main.cpp:2:" in project.error("main.cpp")


def test_a_queue_that_does_not_move_leaves_the_work_here(user, project):
    hog = user.cluster.run(
        "sbatch", "--parsable", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 300"
    )
    try:
        wait_until(lambda: user.cluster.jobs() == ["RUNNING"], pause=0.2)
        result = user.run(*project.command("main.cpp"), OPKILN_QUEUE_TIMEOUT=1)
        assert result.stdout == "42\n" and "OPKILN_QUEUE_TIMEOUT" in result.stderr
        assert user.places() == ["here"] and user.cluster.jobs() == ["RUNNING"]
    finally:
        user.cluster.run("scancel", hog.stdout.strip())


def test_with_no_srun_the_work_stays_here(node):
    project = Project(node)
    project.write("main.cpp", source("42"))
    result = node.run(*project.command("main.cpp"), OPKILN_EXECUTOR="slurm", PATH="/usr/bin:/bin")
    assert result.stdout == "42\n" and "cannot run srun" in result.stderr


@pytest.mark.parametrize("asker", ["load", "prewarm"])
def test_ctrl_c_cancels_running_and_waiting_steps(user, project, asker):
    names = [project.write(f"part{n}.cpp", f"#include <cstdlib>\nint p{n};") for n in range(14)]
    command = project.command(*names) if asker == "load" else [COMMAND, "prewarm", *names]
    process = user.start(*command, BEFORE_COMPILE="sleep 300")
    wait_until(lambda: {"RUNNING", "PENDING"} <= set(user.cluster.jobs()), pause=0.2)
    process.send_signal(signal.SIGINT)
    process.communicate()
    wait_until(lambda: not user.cluster.jobs(), pause=0.2)
    assert "here" not in user.places()


@pytest.mark.parametrize("in_allocation", [False, True])
def test_ctrl_c_cancels_a_step_whose_srun_no_longer_answers_signals(user, project, in_allocation):
    """srun acts on two signals only, and both miss a task that has not yet started."""
    cluster = user.cluster
    srun = shutil.which("srun", path=user.env["PATH"])
    deaf = user.write("deaf/srun", f'#!/bin/sh\ntrap "" TERM\nsetsid -w {srun} "$@"\nexit $?\n')
    deaf.chmod(0o755)
    variables = {"PATH": f"{deaf.parent}:{user.env['PATH']}", "BEFORE_COMPILE": "sleep 300"}
    allocations = [cluster.allocate()] if in_allocation else []
    variables["SLURM_JOB_ID"] = allocations[0] if in_allocation else None
    try:
        process = user.start(*project.command("main.cpp"), **variables)
        wait_until(user.places)
        process.send_signal(signal.SIGINT)
        process.communicate()
        wait_until(lambda: not cluster.steps(), pause=0.2)
        wait_until(lambda: cluster.jobs() == ["RUNNING"] * len(allocations), pause=0.2)
    finally:
        for job in allocations:
            cluster.run("scancel", job)


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_nothing_queued(user, project):
    names = [project.write(f"part{n}.cpp", f"int p{n};") for n in range(14)]
    for moment in range(20):
        process = user.start(*project.command(*names), BEFORE_COMPILE="sleep 300")
        wait_until(user.cluster.jobs)
        time.sleep(moment * 0.02)
        process.send_signal(signal.SIGINT)
        process.communicate()
        wait_until(lambda: not user.cluster.jobs(), pause=0.2)


@pytest.mark.slow
def test_a_real_package_is_installed_through_slurm(user, tmp_path):
    from support.installs import Installer, sdist

    installer = Installer(user.folder / "installer")
    installer.offer(sdist("torchsort", "0.1.9"))
    variables = {
        name: user.env[name] for name in ("SLURM_CONF", "LD_LIBRARY_PATH", "OPKILN_EXECUTOR")
    }
    path = user.env["PATH"].replace(str(sys.executable.rpartition("/")[0]), "")
    command = [installer.interpreter, "-m", "opkiln", "install", "--no-deps", "torchsort"]
    try:
        result = installer.run(*user.cluster.enter, *command, PATH=path, **variables)
    finally:
        installer.stop()
    assert ".so loads" in result.stderr and "here" not in result.stderr, result.stderr
    states = user.cluster.run("squeue", "-h", "--states=all", "--name=opkiln", "-o%m %T").stdout
    assert "4G COMPLETED" in states
