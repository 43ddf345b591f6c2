"""Odd containers and processes: the load works, or one message names cause and remedy."""

import sys

import pytest
from support.container import as_root
from support.loads import NUMBERED, failure_of, load_code, load_number


def limit(name, value):
    return f"import resource; resource.setrlimit(resource.RLIMIT_{name}, {value})\n"


def works_and_is_kept(box, prelude="", **options):
    for number, compiler in enumerate(["auto", "system"]):
        assert load_number(box, number, compiler, prelude, **options) == ""
    assert load_number(box, 0, "auto", prelude, OPKILN_NO_COMPILE=1, **options) == ""


@as_root
@pytest.mark.parametrize("home", [None, "", "/", "/no/such/home", "relative", "/dev/null"])
def test_a_user_with_no_name_and_no_home(box, home):
    box.user = 1_000_680_000
    works_and_is_kept(box, HOME=home, USER=None, XDG_RUNTIME_DIR="/run/user/0")


@as_root
@pytest.mark.parametrize("writable", ["/tmp", "/dev/shm", "/home"])
def test_only_one_folder_is_writable(box, writable):
    for folder in {"/home", "/tmp", "/var/tmp", "/dev/shm"} - {writable}:
        box.remount(folder, "ro")
    if writable == "/home":
        assert "Set TMPDIR" in failure_of(box, 1)
        box.env["TMPDIR"] = "/home"
    works_and_is_kept(box)


@as_root
def test_nothing_is_writable(box):
    for folder in ("/home", "/tmp", "/var/tmp", "/dev/shm"):
        box.remount(folder, "ro")
    assert "Set TMPDIR to a writable folder" in failure_of(box, 1)


@as_root
@pytest.mark.unsanitized
def test_no_proc(box):
    box.mount("/proc")
    assert "needs /proc" in failure_of(box, 1)


@as_root
@pytest.mark.parametrize("head", ["", "#include <cstdlib>"])
def test_sources_in_the_root_folder(box, head):
    box.inside("/op.cpp").write_text(
        f'{head}\n#define NAME "n.h"\n#include NAME\nextern "C" int value() {{ return N; }}\n'
        'extern "C" int name_size() { return sizeof __FILE__; }'
    )
    box.inside("/k.cu").write_text('#include "n.h"\n__global__ void fill(int* x) { *x = N; }')
    code = "from opkiln import load_op; op = load_op('op.cpp'); load_op('k.cu').fill;"
    for number in (1, 2):
        box.inside("/n.h").write_text(f"#define N {number}")
        assert (
            box.python(code + "print(op.value(), op.name_size())", cwd="/").stdout
            == f"{number} 8\n"
        )


@as_root
def test_the_client_is_process_1(box):
    first = ["unshare", "--pid", "--fork", "--mount-proc"]
    for _ in range(2):
        box.run(*first, sys.executable, "-c", load_code(1), user=0)
    box.opkiln("verify", user=0)


@as_root
def test_root_only_in_a_user_namespace(box):
    load_number(box, 1, user=0, HOME=None)
    box.run("unshare", "--map-root-user", sys.executable, "-c", load_code(1))


@as_root
@pytest.mark.parametrize("processes", [1, 2, 3, 4, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.unsanitized
def test_too_few_processes(box, processes):
    box.user = 4400 + processes
    prelude = limit("NPROC", (processes, processes))
    errors = box.python(prelude + load_code(1, "system"), status=None).stderr
    assert "Raise the limit" in errors
    box.opkiln("daemon", "stop")
    load_number(box, 1, "system")


ODD_PROCESSES = {
    "no variables": "[os.environ.pop(name) for name in list(os.environ) if 'OPKILN' not in name]",
    "odd variables": "os.environb.update({b'A\\xff': b'\\xfe\\n', b'LC_ALL': b'tr_TR.nothing'})",
    "huge variables": "os.environ.update({f'V{n}': 'x' * 10_000 for n in range(100)})",
    "no descriptors 0 to 2": "os.closerange(0, 3)",
    "many descriptors": limit("NOFILE", (2048, 2048)) + "[os.dup(0) for _ in range(1500)]",
    "few descriptors": limit("NOFILE", (48, 48)),
    "a deleted folder": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "blocked signals": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "a busy timer": "signal.signal(signal.SIGALRM, lambda *_: None);"
    "signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001);"
    "atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)",
    "a small stack": limit("STACK", (128 << 10, -1)),
    "little address space": limit("AS", (64 << 20, -1)),
}


@pytest.mark.parametrize("oddity", ODD_PROCESSES)
@pytest.mark.unsanitized
def test_an_odd_process(node, oddity):
    works_and_is_kept(node, f"import atexit, os, signal\n{ODD_PROCESSES[oddity]}\n")
    assert (node.store / "daemon.log").read_text().count(" started\n") == 1


def test_odd_names_of_folders(node):
    odd = node.folder / ("a b'\"$(x);#%?,=é\udcff\n" + "long" * 40)
    odd.mkdir()
    options = {"OPKILN_CACHE_DIR": odd / "store", "TMPDIR": odd}
    works_and_is_kept(node, cwd=odd, **options)
    assert node.report("stats", **options)["compiles"] == 2
    node.opkiln("daemon", "stop", **options)


def test_a_warning_that_cannot_be_printed_does_not_fail_the_load(node):
    prelude = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 2)\n"
    load_number(node, 1, prelude=prelude, OPKILN_MAX_SIZE="1")


def test_many_threads_load_and_fork_at_once(node):
    code = f"""
        import multiprocessing, opkiln
        from concurrent.futures import ThreadPoolExecutor

        def load(index):
            op = opkiln.load_op("op.cpp", source={NUMBERED!r}, defines={{"N": index % 4}})
            assert op.value() == index % 4

        with ThreadPoolExecutor(128) as pool:
            loads = pool.map(load, range(1000))
            fork = multiprocessing.get_context("fork").Process
            children = [fork(target=load, args=[index]) for index in range(16)]
            for child in children:
                child.start()
            list(loads)
        for child in children:
            child.join()
            assert child.exitcode == 0
    """
    node.python(code)
    assert node.stats()["compiles"] == 4
    assert (node.store / "daemon.log").read_text().count(" started\n") == 1
