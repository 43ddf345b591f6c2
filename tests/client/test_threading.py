"""Which threads run parallel_for, in processes of their own."""

import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

PRELUDE = f"""
import ctypes, glob, os, signal, threading

def load():
    import opkiln
    signal.alarm(120)
    return opkiln.load_op({str(Path(__file__).parent / "ops" / "probe.cpp")!r})

def pool_size():
    names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
    return names.count("opkiln\\n")

def in_child(action):
    pid = os.fork()
    if pid == 0:
        signal.alarm(120)
        os._exit(0 if action() else 1)
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def script(shared_node):
    def run(code, threads="3"):
        shared_node.python(PRELUDE + textwrap.dedent(code), OMP_NUM_THREADS=threads)

    return run


@pytest.fixture
def renamed_libgomp(tmp_path):
    found = subprocess.check_output(["g++", "-print-file-name=libgomp.so.1"], text=True)
    return shutil.copy(found.strip(), tmp_path / "libgomp-a34b3233.so.1")


def test_own_pool_runs_each_task_once_for_many_callers(script):
    script("""
        import numpy as np
        from concurrent.futures import ThreadPoolExecutor
        op = load()
        assert pool_size() == 0
        assert (op.meet(), pool_size()) == (0b111, 2)

        def visit(tasks):
            visits, thread_of = np.zeros((2, tasks + 1), np.int32)
            op.visit(visits, thread_of, tasks)
            assert visits.tolist() == [1] * tasks + [0]
            assert 0 <= thread_of.min() and thread_of.max() < (3 if tasks > 1 else 1)

        list(ThreadPoolExecutor(6).map(visit, [0, 1, 2, 3, 50, 5000] * 40))
        assert pool_size() == 2
    """)


def test_own_pool_keeps_to_the_affinity_mask(script):
    core = min(os.sched_getaffinity(0))
    script(f"os.sched_setaffinity(0, [{core}]); assert load().threads() == 1", threads=None)


def test_own_pool_follows_the_environment_of_the_first_call_in_a_process(script):
    script("""
        def threads_with(setting):
            os.environ["OMP_NUM_THREADS"] = setting
            return op.threads()

        op = load()
        assert (threads_with("5"), threads_with("6")) == (5, 5)
        in_child(lambda: threads_with("7") == 7)
    """)


@pytest.mark.parametrize("runtime", ["libgomp.so.1", "libomp.so.5", "renamed"])
def test_uses_an_openmp_runtime_that_is_loaded_later(script, renamed_libgomp, runtime):
    script(f"""
        op = load()
        assert op.threads() == 3
        openmp = ctypes.CDLL({str(renamed_libgomp) if runtime == "renamed" else runtime!r})
        openmp.omp_set_num_threads(2)
        assert (op.meet(), pool_size(), len(os.listdir("/proc/self/task"))) == (0b11, 0, 2)
    """)


@pytest.mark.parametrize("runtime", ["libgomp.so.1", None])
def test_works_after_fork(script, runtime):
    script(f"""
        ctypes.CDLL({runtime!r})
        op = load()
        assert op.meet() == 0b111
        in_child(lambda: op.meet() == load().meet() == 0b111 and pool_size() == 2)
        assert op.meet() == 0b111
    """)


def test_works_when_first_imported_in_a_forked_child(script):
    script("""
        openmp = ctypes.CDLL("libgomp.so.1")
        openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 3, 0)
        in_child(lambda: load().meet() == 0b111)
    """)


def test_fork_while_another_thread_calls(script):
    script(
        """
        import numpy as np
        op, done = load(), threading.Event()

        def keep_calling():
            visits, thread_of = np.zeros((2, 64), np.int32)
            while not done.is_set():
                op.visit(visits, thread_of, 64)

        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(20):
            in_child(lambda: op.meet() == 0b11)
        done.set()
    """,
        threads="2",
    )


def test_exit_while_a_daemon_thread_calls(script):
    script("""
        op, started = load(), threading.Event()

        def keep_calling():
            while op.threads():
                started.set()

        threading.Thread(target=keep_calling, daemon=True).start()
        started.wait()
    """)
