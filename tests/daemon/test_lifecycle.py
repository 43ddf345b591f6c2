"""The daemon starts on demand, holds nothing of its clients, and may die at any moment."""

import fcntl
import json
import os
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

import opkiln
import pytest
from support.compilers import is_running, kill
from support.node import COMMAND, wait_until


def outputs(clients):
    return [client.communicate()[0].strip() for client in clients]


def test_counters_outlive_a_daemon_that_exits_when_idle(kiln):
    op = kiln.op("7")
    assert kiln.value(op) == 7
    daemon = kiln.status()["pid"]
    assert kiln.value(op, {"OPKILN_IDLE_TIMEOUT": 0.1}) == 7
    wait_until(lambda: not is_running(daemon))
    assert not os.path.exists(kiln.status()["socket"])
    assert "idle" in kiln.log()
    stats = kiln.node.stats()
    assert (stats["compiles"], stats["local_hits"], stats["remote_hits"]) == (1, 1, 0)


def test_loads_succeed_while_daemons_keep_exiting(kiln):
    op = kiln.op("3")
    code = f"""
        import opkiln, random, time
        for _ in range(15):
            time.sleep(random.uniform(0, 0.15))
            assert opkiln.load_op({str(op)!r}).value() == 3
        print("done")
    """
    clients = [kiln.node.start_python(code, OPKILN_IDLE_TIMEOUT=0.001) for _ in range(3)]
    assert outputs(clients) == ["done"] * 3
    assert kiln.log().count("started") > 1
    assert kiln.compiles() == 1


def test_the_daemon_keeps_nothing_of_the_client_that_started_it(kiln):
    lock_path = kiln.node.folder / "lock"
    with open(lock_path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        code = (
            "import opkiln, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
            f"opkiln.load_op({str(kiln.op('1'))!r})"
        )
        # This returns only once every holder of the pipes has gone.
        subprocess.run(
            [sys.executable, "-c", code],
            env={**kiln.node.env, "SOME_SECRET": "hunter2"},
            cwd=kiln.node.folder,
            pass_fds=[lock.fileno()],
            capture_output=True,
            check=True,
        )
    with open(lock_path) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    daemon = kiln.status()["pid"]
    assert os.readlink(f"/proc/{daemon}/cwd") == "/"
    assert b"hunter2" not in Path(f"/proc/{daemon}/environ").read_bytes()
    assert os.getsid(daemon) != os.getsid(0)
    assert "libcuda" not in Path(f"/proc/{daemon}/maps").read_text()


@pytest.mark.parametrize("victim", ["client", "daemon"])
def test_a_waiter_finishes_after_a_kill(kiln, watched, victim):
    op = kiln.op("5", compiler="system")
    watched.hold()
    first = kiln.start(op)
    compiling = watched.wait_for(1)
    waiter = kiln.start(op)
    if victim == "client":
        assert "waiting for another process's build" in waiter.stderr.readline()
        first.kill()
    else:
        kill(kiln.status()["pid"])
        wait_until(lambda: not is_running(compiling))
        watched.wait_for(2)
    watched.release()
    assert outputs([waiter, first]) == ["5", "" if victim == "client" else "5"]
    assert len(watched.started()) == (1 if victim == "client" else 2)


def test_a_loaded_op_outlives_its_daemon_and_its_store(kiln):
    op = kiln.load(kiln.op("9"))
    kill(kiln.status()["pid"])
    subprocess.run(["rm", "-r", kiln.node.store], check=True)
    assert op.value() == 9
    assert kiln.value(kiln.op("10")) == 10


def test_a_daemon_whose_socket_was_removed_gives_way(kiln):
    op = kiln.op("1")
    kiln.load(op)
    first = kiln.status()
    os.unlink(first["socket"])
    assert kiln.value(op) == 1
    wait_until(lambda: not is_running(first["pid"]))
    assert kiln.status()["running"]


def test_each_request_brings_its_own_environment_and_folder(kiln):
    op = kiln.op("N", head="#include <n.h>")
    for number in (1, 2):
        folder = kiln.node.write(f"job{number}/inc/n.h", f"#define N {number}").parent
        assert kiln.value(op, {"CPATH": "inc"}, cwd=folder.parent) == number
    assert "no-such-c++" in kiln.error(kiln.op("1", compiler="system"), {"CXX": "no-such-c++"})
    assert kiln.log().count("started") == 1


def test_run_status_and_stop_by_hand(kiln):
    kiln.node.opkiln("daemon", "status", status=1)
    daemon = kiln.node.start(COMMAND, "daemon", "run")
    wait_until(lambda: kiln.status()["running"])
    assert kiln.status()["pid"] == daemon.pid
    assert "already serves" in kiln.node.opkiln("daemon", "run", status=1).stderr
    assert kiln.value(kiln.op("4")) == 4
    kiln.node.opkiln("daemon", "stop")
    assert "built op for" in daemon.communicate()[1]
    assert daemon.returncode == 0


def test_sigterm_writes_the_counters(kiln):
    op = kiln.op("1")
    kiln.load(op)
    kiln.load(op)
    daemon = kiln.status()["pid"]
    os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: not is_running(daemon))
    assert kiln.node.stats()["local_hits"] == 1


def test_a_daemon_of_another_protocol_is_explained_and_left_alone(kiln):
    path = kiln.status()["socket"]
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()

        def answer():
            with server.accept()[0] as connection:
                connection.recv(1 << 20)
                connection.sendall(b"OPKN" + struct.pack("III", 99, 0, 0))

        thread = threading.Thread(target=answer)
        thread.start()
        assert "protocol 99" in kiln.error("cpu_adam")
        thread.join()
    os.unlink(path)


def test_stalled_and_garbled_clients_delay_nobody(kiln):
    op = kiln.op("6")
    kiln.load(op)
    header = b"OPKN" + struct.pack("III", 2, 1, 1)
    messages = [b"", header[:7], header + struct.pack("I", 1 << 29), b"GET / HTTP/1.1\r\n\r\n"]
    messages += [header + struct.pack("I", 3) + b"abc", header + struct.pack("I", 0xFFFFFFFF)]
    peers = [socket.socket(socket.AF_UNIX) for _ in messages]
    for peer, message in zip(peers, messages):
        peer.connect(kiln.status()["socket"])
        peer.sendall(message)
    assert kiln.value(op) == 6
    assert b"other than opkiln" in peers[3].recv(4096)
    assert b"cannot decode" in peers[4].recv(4096)
    assert b"over the limit" in peers[5].recv(4096)
    for peer in peers:
        peer.close()
    assert kiln.log().count("started") == 1


def test_the_socket_is_in_a_private_folder(kiln):
    folder = os.stat(os.path.dirname(kiln.status()["socket"]))
    assert (folder.st_uid, stat.S_IMODE(folder.st_mode)) == (os.geteuid(), 0o700)


@pytest.mark.extended
def test_a_suspended_daemon_is_replaced(kiln):
    op = kiln.op("2")
    kiln.node.opkiln("prewarm", op)
    kiln.error("no_such_op")
    suspended = kiln.status()["pid"]
    os.kill(suspended, signal.SIGSTOP)
    try:
        assert outputs(kiln.crowd(op, 3)) == ["2"] * 3
        assert kiln.status()["pid"] != suspended
    finally:
        os.kill(suspended, signal.SIGCONT)
    wait_until(lambda: not is_running(suspended))


@pytest.mark.slow
def test_a_suspended_daemon_is_replaced_though_it_takes_no_more_bytes(kiln):
    kiln.error("no_such_op")
    suspended = kiln.status()["pid"]
    os.kill(suspended, signal.SIGSTOP)
    try:
        source = 'extern "C" int value() { return 2; }' + " " * (8 << 20)
        assert kiln.value("op.cpp", source=source) == 2
    finally:
        os.kill(suspended, signal.SIGKILL)


def test_a_pinned_client_does_not_pin_the_daemon(kiln):
    core, op = min(os.sched_getaffinity(0)), str(kiln.op("1"))
    kiln.node.python(
        f"import opkiln, os; os.sched_setaffinity(0, [{core}]); opkiln.load_op({op!r})"
    )
    assert os.sched_getaffinity(kiln.status()["pid"]) >= os.sched_getaffinity(0)


def test_one_jobs_small_stack_does_not_bind_the_compiles_of_others(kiln):
    load = f"import opkiln; opkiln.load_op({str(kiln.op('1'))!r})"
    kiln.node.run("prlimit", "--stack=524288:", sys.executable, "-c", load)
    head = """
        template <int N> struct Deep { static constexpr int depth = Deep<N - 1>::depth + 1; };
        template <> struct Deep<0> { static constexpr int depth = 0; };"""
    assert kiln.value(kiln.op("Deep<600>::depth", "deep", head)) == 600


def test_installations_that_share_their_files_have_a_daemon_each(kiln):
    package = Path(opkiln.__file__).parent
    sockets = set()
    for twin in (kiln.node.folder / "a/opkiln", kiln.node.folder / "b/opkiln"):
        (twin / "share/opkiln/kernels").mkdir(parents=True)
        (twin / "bin").mkdir()
        (twin / "libexec").symlink_to(package / "libexec")
        first = kiln.node.folder / "a/opkiln/bin/opkiln"
        os.link(first, twin / "bin/opkiln") if sockets else shutil.copy(
            package / "bin/opkiln", first
        )
        status = kiln.node.run(twin / "bin/opkiln", "daemon", "status", "--json", status=1)
        sockets.add(json.loads(status.stdout)["socket"])
    assert len(sockets) == 2


def test_the_environment_may_grow_while_another_thread_loads(kiln):
    kiln.node.python(
        f"""
        import opkiln, os, threading, time

        def grow():
            for number in range(3000):
                os.environ[f"GROWN_{{number}}"] = "x"
                time.sleep(0)

        opkiln.load_op({str(kiln.op("1"))!r})
        thread = threading.Thread(target=grow)
        thread.start()
        while thread.is_alive():
            opkiln.load_op({str(kiln.op("1"))!r})
        """,
        MALLOC_PERTURB_=85,
    )
