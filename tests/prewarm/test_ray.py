"""Compiles as tasks of a real Ray cluster, whose workers cannot see the sources."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prewarm.cluster import NODES, ON_A_NODE, Submitter
from prewarm.ops import TASKS, write_op
from prewarm.ray_cluster import HEAD, RayCluster
from support import toolchains
from support.extensions import Project, source
from support.node import wait_until
from support.pages import follow
from support.small_installs import Index, Venv

CORES = 2
CLIENT = f"ray://{HEAD}:10001"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    idle = {"RAY_enable_worker_prestart": 0, "RAY_prestart_worker_first_driver": 0}
    ray = RayCluster(tmp_path_factory.mktemp("ray"), CORES, **idle)
    yield ray
    ray.stop()


@pytest.fixture(scope="module")
def shared_user(cluster):
    """Each daemon is a Ray job, whose worker processes are slow to start."""
    submitter = Submitter(cluster)
    yield submitter
    submitter.stop()


@pytest.fixture
def user(shared_user):
    shared_user.reset()
    yield shared_user
    for name in NODES:
        shutil.rmtree(shared_user.cluster.folder / f"own-{name}/bin", ignore_errors=True)


@pytest.fixture
def project(user):
    made = Project(user, secrets.token_hex(4))
    made.write("main.cpp", source("base() + 2"))
    return made


def load(project, **variables):
    """Returns the warnings."""
    result = project.node.run(*project.command("main.cpp"), **variables)
    assert result.stdout == "42\n"
    return result.stderr


def parts(project, count):
    return [project.write(f"part{n}.cpp", f"int p{n};") for n in range(count)]


def put_on_workers_path(cluster, program):
    for name in NODES:
        (cluster.folder / f"own-{name}/bin").mkdir(exist_ok=True)
        (cluster.folder / f"own-{name}/bin/{program.name}").symlink_to(program)


def install_gcc(prefix):
    """This machine's g++, with its own copy of the headers that come with it."""
    libraries = Path(subprocess.check_output(["g++", "-print-libgcc-file-name"], text=True)).parent
    copy = prefix / libraries.relative_to("/usr")
    shutil.copytree(libraries / "include", copy / "include")
    (copy / "include/extra.h").write_text(
        "const char* where = __FILE__;\n[[deprecated]] int old();"
    )
    for entry in libraries.iterdir():
        if entry.name != "include":
            (copy / entry.name).symlink_to(entry)
    (prefix / "bin").mkdir()
    return Path(shutil.copy(shutil.which("g++"), prefix / "bin/g++"))


class Hang:
    """Compiles that never end. Their processes share a lock."""

    def __init__(self, cluster):
        self._lock = cluster.login.write("lock", "")
        self.hook = f"exec 9< {self._lock}; flock --shared 9; echo >> {self._lock}; sleep 500"

    def count(self):
        return len(self._lock.read_text())

    def is_over(self):
        with self._lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True


def test_objects_are_built_on_workers_that_get_no_secret(user, project):
    project.write("include/n.h", "#define N 2")
    project.write("main.cpp", '#include "n.h"\n' + source("base() + N"))
    seen = user.cluster.folder / "seen"
    env = {
        "HF_TOKEN": "secret-marker",
        "BEFORE_COMPILE": f"{ON_A_NODE} cat /proc/[0-9]*/environ >> {seen} 2> /dev/null",
    }
    assert project.answer("main.cpp", *parts(project, 1), cflags=["-Iinclude"], env=env) == 42
    assert len(user.places()) == 2 and set(user.places()) <= set(NODES)
    assert b"RAY_RAYLET_PID" in seen.read_bytes()
    assert b"secret-marker" not in seen.read_bytes()


def test_the_manuals_ray_commands(user, marked_samples):
    user.write("Makefile", "main.o:\n")
    user.write("main.cpp", "int main() {}")
    follow(user, marked_samples[-1:], OPKILN_EXECUTOR=None, RAY_ADDRESS=CLIENT)
    (place,) = user.places()
    assert place in NODES


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_package_is_installed_through_ray(user, project, tool):
    index = Index(project.folder / "index")
    index.torch(1)
    index.sdist("fused")
    venv = Venv(project.folder / "user", index, tool)
    venv.plain("torch")
    (venv.site / "ray.pth").write_text(str(user.env["PYTHONPATH"]))
    settings = {**user.cluster.user_settings, "PYTHONPATH": None, "OPKILN_VERBOSE": 1}
    try:
        command = [*user.cluster.enter, venv.interpreter, "-m", "opkiln", "install", "fused"]
        venv.run(*command, **settings)
        assert venv.value("fused.lib.release()") == "1"
        assert "on Ray" in venv.own("explain", "fused", status=None).stdout
    finally:
        venv.own("daemon", "stop")


@pytest.mark.parametrize("in_package", [False, True])
def test_a_compiler_at_another_path_gives_what_ours_would(user, project, in_package):
    ours = install_gcc(project.folder / "gcc")
    put_on_workers_path(user.cluster, install_gcc(user.cluster.folder / project.folder.name))
    folder = project.write("p/a.cpp", "#include <extra.h>\nint a = old();").parent
    variables = {"_OPKILN_PACKAGE": "p", "_OPKILN_PACKAGE_ROOT": folder} if in_package else {}
    results = []
    for executor in ("ray", "local"):
        command = ["cc", ours, "-g", "-MD", "-c", "a.cpp"]
        options = {"OPKILN_EXECUTOR": executor, "OPKILN_VERBOSE": 1, **variables}
        said = user.opkiln(*command, cwd=folder, **options).stderr.splitlines()
        assert any("a task ran on" in line for line in said) == (executor == "ray")
        assert any(line.startswith("opkiln: running") for line in said) == (executor == "local")
        warning = [line for line in said if not line.startswith("opkiln:")]
        results.append([warning, *((folder / name).read_bytes() for name in ("a.o", "a.d"))])
        user.opkiln("rm", "p" if in_package else "cc")
    assert results[0] == results[1] and f"{project.folder}/gcc/" in "".join(results[0][0])


def test_an_extension_is_built_by_a_compiler_at_another_path(user, project):
    put_on_workers_path(user.cluster, install_gcc(user.cluster.folder / project.folder.name))
    project.write("main.cpp", source("base() + 2") + "#include <extra.h>\n#include <stdint.h>")
    said = load(project, CXX=install_gcc(project.folder / "gcc"), OPKILN_VERBOSE=1)
    assert "a task ran on" in said and "compiled here" not in said, said


def test_a_compiler_at_another_path_with_other_headers_is_not_believed(user, project):
    ours = install_gcc(project.folder / "gcc")
    put_on_workers_path(user.cluster, install_gcc(user.cluster.folder / project.folder.name))
    (header,) = project.folder.glob("gcc/lib/**/extra.h")
    header.write_text('const char* where = "ours";')
    project.write("a.cpp", "#include <extra.h>")
    said = user.opkiln("cc", ours, "-c", "a.cpp", cwd=project.folder, OPKILN_VERBOSE=1).stderr
    assert "extra.h changed" in said and b"ours" in (project.folder / "a.o").read_bytes()


@pytest.fixture
def nvcc(user, project):
    """One that the workers cannot see. They have the same on their PATH."""
    theirs = toolchains.nvcc()
    put_on_workers_path(user.cluster, theirs)
    ours = project.folder / "cuda"
    # Hard links save a copy of 200 MB, where the two folders are on one disk.
    if user.run("cp", "-al", theirs.parents[1], ours, status=None).returncode:
        shutil.copytree(theirs.parents[1], ours, dirs_exist_ok=True)
    return ours / "bin/nvcc"


def test_nvcc_is_found_at_another_path(user, project, nvcc):
    project.write("k.cu", "__global__ void k(int* x) { *x = 3; }")
    command = ["cc", nvcc, f"-I{nvcc.parents[1]}/include", "-MD", "-c", "k.cu"]
    said = user.opkiln(*command, cwd=project.folder, OPKILN_VERBOSE=1).stderr
    assert "a task ran on" in said and "compiled here" not in said
    depfile = (project.folder / "k.d").read_text()
    assert f"{nvcc.parents[1]}/include/cuda_runtime.h" in depfile
    assert str(toolchains.HOME) not in depfile


@pytest.mark.slow
def test_cuda_headers_that_nvcc_includes_by_itself_are_sent(user, project, nvcc):
    view = project.folder / "links"
    view.mkdir()
    for entry in (nvcc.parents[1] / "include").iterdir():
        (view / entry.name).symlink_to(entry)
    project.write("k.cu", "__global__ void k(int* x) { *x = 3; }")
    command = ["cc", nvcc, f"-I{view}", "-c", "k.cu"]
    said = user.opkiln(*command, cwd=project.folder, OPKILN_VERBOSE=1).stderr
    assert "a task ran on" in said and "compiled here" not in said, said


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["OPKILN_NVCC", "OPKILN_NVRTC"])
def test_kernels_are_built_by_a_toolkit_at_another_path(user, nvcc, setting):
    (nvrtc,) = nvcc.parents[1].glob("lib/libnvrtc.so.*")
    chosen = {setting: nvcc if setting == "OPKILN_NVCC" else nvrtc}
    command = ["prewarm", write_op(user), "--arch=9.0"]
    said = user.opkiln(*command, OPKILN_VERBOSE=1, **chosen).stderr
    assert said.count("a task ran on") == TASKS - 2 and " here" not in said, said
    user.opkiln(*command, "--check", **chosen)
    user.opkiln("rm", "op")


@pytest.mark.slow
def test_an_extensions_cuda_source_is_built_by_an_nvcc_at_another_path(user, project, nvcc):
    project.write("k.cu", "__global__ void k(int* x) { *x = 3; }")
    (nvcc.parents[1] / "lib/libcudart.so").symlink_to("libcudart.so.13")
    cuda = {"nvcc": nvcc, "cuda_home": nvcc.parents[1], "cuda_cflags": ["-Xcompiler=-fPIC"]}
    libraries = [f"-L{nvcc.parents[1]}/lib", f"-Wl,-rpath,{nvcc.parents[1]}/lib", "-lcudart"]
    command = project.command("main.cpp", "k.cu", ldflags=libraries, **cuda)
    result = user.run(*command, OPKILN_VERBOSE=1)
    assert result.stdout == "42\n" and "compiled here" not in result.stderr, result.stderr
    assert result.stderr.count("a task ran on") == 2


def test_workers_with_another_compiler_or_no_opkiln_are_passed_over(user, project):
    folder = user.cluster.folder
    (folder / "own-n0/c++").write_text('#!/bin/sh\nexec g++ "$@"\n')
    (folder / "own-n1/site/opkiln").rename(folder / "own-n1/site/gone")
    try:
        assert project.answer("main.cpp", *parts(project, 3)) == 42
        assert user.places() == ["n2"] * 4

        (folder / "own-n2/c++").unlink()
        project.write("main.cpp", source("42"))
        said = load(project)
        assert "is missing" in said and "no other worker is left" in said
    finally:
        (folder / "own-n1/site/gone").rename(folder / "own-n1/site/opkiln")


def test_a_task_that_fits_no_worker_is_compiled_here(user, project):
    project.write("k.cu", "#error nvcc has run")
    targets = [f"-gencode=arch=compute_{each},code=compute_{each}" for each in (80, 86, 90)]
    command = ["cc", toolchains.nvcc(), "-t3", *targets, "-c", "k.cu"]
    said = user.opkiln(*command, cwd=project.folder, status=None, OPKILN_VERBOSE=1).stderr
    assert "no worker has 3 CPU and 3 GiB" in said and "nvcc has run" in said


def test_an_error_is_this_machines_own(user, project):
    project.write("main.cpp", source("undeclared"))
    assert f"{project.folder}/main.cpp:2:" in project.error("main.cpp")
    assert user.places()[0] in NODES and user.places()[1:] == ["here"]


@pytest.mark.parametrize(
    "address",
    [f"{HEAD}:6379", pytest.param(CLIENT, marks=pytest.mark.slow)],
    ids=["node", "client"],
)
def test_ctrl_c_cancels_running_and_waiting_tasks(user, project, address):
    slots, hang = CORES * len(NODES), Hang(user.cluster)
    command = project.command(*parts(project, slots + 3))
    process = user.start(*command, BEFORE_COMPILE=hang.hook, RAY_ADDRESS=address)
    wait_until(lambda: hang.count() == slots, seconds=240)
    free = "import json, ray; ray.init('auto'); print(json.dumps(ray.available_resources()))"
    left = json.loads(user.python(free).stdout.splitlines()[-1])
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert "CPU" not in left and left["memory"] <= 1 << 30, "only the head's memory is free"
    wait_until(hang.is_over)
    wait_until(lambda: not list(user.cluster.folder.glob("own-*/tmp/*/build-*")))
    load(project, RAY_ADDRESS=address)
    assert len(user.places()) == slots + 1 and "here" not in user.places()


def drivers(cluster):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_driver = b"ray_driver.py" in (process / "cmdline").read_bytes()
            if is_driver and bytes(cluster.folder) in (process / "environ").read_bytes():
                found.append(process)
        except OSError:
            pass
    return found


@pytest.mark.slow
@pytest.mark.parametrize("address", [CLIENT, None], ids=["client", "auto"])
def test_a_killed_prewarm_leaves_nothing_running(user, project, address):
    hang, earlier = Hang(user.cluster), set(drivers(user.cluster))
    op = project.write("op.cpp", "#include <cstdlib>\nint p;")
    command = [sys.executable, "-m", "opkiln", "prewarm", op]
    process = user.start(*command, BEFORE_COMPILE=hang.hook, RAY_ADDRESS=address)
    wait_until(hang.count, seconds=240)
    (driver,) = set(drivers(user.cluster)) - earlier
    process.kill()
    process.communicate()
    assert user.places()[0] in NODES
    wait_until(lambda: hang.is_over() and driver not in drivers(user.cluster), pause=0.2)


@pytest.mark.slow
def test_a_killed_driver_is_replaced_and_an_idle_one_ends(user, project):
    wait_until(lambda: not drivers(user.cluster), pause=0.5)
    hang, once = Hang(user.cluster), user.cluster.folder / f"{project.folder.name}.once"
    hook = f"mkdir {once} 2> /dev/null && {{ {hang.hook}; }}"
    process = user.start(*project.command("main.cpp"), BEFORE_COMPILE=hook)
    wait_until(hang.count, seconds=240)
    (driver,) = drivers(user.cluster)
    os.kill(int(driver.name), signal.SIGKILL)
    assert process.communicate()[0] == "42\n"
    assert len(user.places()) == 2 and "here" not in user.places()
    wait_until(lambda: hang.is_over() and not drivers(user.cluster), pause=0.5)


@pytest.mark.parametrize("address", [f"{HEAD}:6379", CLIENT])
def test_a_refused_token_leaves_the_work_here(user, project, address):
    said = load(project, RAY_ADDRESS=address, RAY_AUTH_TOKEN="secret-marker")
    assert "refused our token" in said and "secret-marker" not in said
    assert user.places() == ["here"]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PYTHONPATH": None}, "cannot import ray. Run `pip install 'opkiln[ray]'`"),
        ({"RAY_ADDRESS": "local"}, "RAY_ADDRESS is not the address of a cluster's head"),
        ({"RAY_ADDRESS": f"http://{HEAD}:8265"}, "Set it to ray://HOST:10001"),
        ({"RAY_ADDRESS": f"{HEAD}:1"}, f"nothing answers at {HEAD}:1"),
    ],
)
def test_without_a_cluster_the_work_stays_here(user, project, variables, cause):
    assert cause in load(project, **variables) and user.places() == ["here"]


@pytest.mark.parametrize(
    ("address", "problem"),
    [(f"{HEAD}:1", "nothing answers"), pytest.param(None, "", marks=pytest.mark.slow)],
)
def test_doctor_says_whether_the_cluster_can_be_used(user, address, problem):
    said = user.opkiln("doctor", status=None, RAY_ADDRESS=address).stdout
    assert "Settings" in said
    assert said.partition("OPKILN_EXECUTOR is ray, and ")[2].partition(" at ")[0] == problem


@pytest.mark.slow
def test_no_cluster_is_started_where_none_is_found(user, project):
    alone = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-m", "opkiln", "doctor"]
    said = user.run(*alone, status=1, RAY_ADDRESS=None, RAY_TMPDIR=project.folder).stdout
    assert "Could not find any running Ray instance" in said, said
    assert not list(project.folder.glob("ray/session*"))


@pytest.mark.slow
@pytest.mark.parametrize("address", [f"{HEAD}:6379", CLIENT])
def test_another_version_of_ray_is_named(user, project, address):
    patch = project.write("old/sitecustomize.py", "import ray\nray.__version__ = '2.55.1'")
    path = f"{patch.parent}:{user.env['PYTHONPATH']}"
    said = user.opkiln("doctor", status=1, PYTHONPATH=path, RAY_ADDRESS=address).stdout
    assert "2.55.1" in said and "Use the cluster's versions of Ray and Python" in said, said


@pytest.mark.slow
def test_a_full_cluster_leaves_the_work_here_but_our_own_tasks_are_waited_for(user, project):
    other, hang, slots = Submitter(user.cluster), Hang(user.cluster), CORES * len(NODES)
    command = project.command(*parts(project, slots + 1))
    process = user.start(*command, BEFORE_COMPILE=hang.hook, OPKILN_QUEUE_TIMEOUT=30)
    try:
        wait_until(lambda: hang.count() == slots, seconds=240)
        said = other.run(*project.command("main.cpp"), OPKILN_QUEUE_TIMEOUT=31).stderr
        assert "OPKILN_QUEUE_TIMEOUT" in said and user.places()[slots:] == ["here"]
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate()
        other.stop()
    wait_until(hang.is_over)


# Signals those of the first compile's ancestors that have these names, and then hangs.
SIGNAL = """{on_a_node} mkdir {once} 2> /dev/null && {{
  ancestor=$$ victims=
  while [ $ancestor -gt 1 ]; do
    grep -qE '^({names})' /proc/$ancestor/comm && victims="$victims $ancestor"
    ancestor=$(sed -n 's/^PPid:\\t//p' /proc/$ancestor/status)
  done
  kill -{signal} $victims
  {hang}
}}"""


# These cost the cluster a node, so they come last.
@pytest.mark.parametrize(
    ("names", "how"),
    [
        ("ray::", "KILL"),
        ("raylet", "KILL"),
        pytest.param("raylet|ray::", "STOP", marks=pytest.mark.slow),
    ],
    ids=["worker", "node", "frozen node"],
)
def test_a_lost_task_is_tried_again(user, project, names, how):
    hang, once = Hang(user.cluster), user.cluster.folder / f"{project.folder.name}.once"
    words = {"on_a_node": ON_A_NODE, "once": once, "names": names, "signal": how}
    load(project, BEFORE_COMPILE=SIGNAL.format(**words, hang=hang.hook))
    assert len(user.places()) == 2 and set(user.places()) <= set(NODES)
    wait_until(lambda: how == "STOP" or hang.is_over())
