"""One compile for all who ask, within limits, and never in the way of a hit."""

import signal
import time

import pytest
from support.compilers import is_running, kill
from support.node import COMMAND, wait_until


def wait_for_connections(kiln, count):
    threads = f"/proc/{kiln.status()['pid']}/status"

    def enough():
        with open(threads) as status:
            return int(status.read().split("Threads:")[1].split()[0]) >= count + 2

    wait_until(enough)
    time.sleep(0.3)


def test_all_who_wait_get_the_one_compiles_error_and_a_fix_works(kiln, watched):
    op = kiln.op("undeclared", compiler="system")
    watched.hold()
    clients = kiln.crowd(op, 8)
    watched.wait_for(1)
    wait_for_connections(kiln, 8)
    watched.release()
    for client in clients:
        errors = client.communicate()[1]
        assert f"{op}/op.cpp:2:" in errors and "'undeclared' was not declared" in errors
    assert len(watched.started()) == 1
    assert kiln.value(kiln.op("2", compiler="system")) == 2


def test_one_key_with_other_headers_shares_neither_result_nor_error(kiln, watched):
    ops = [kiln.op("n()", name, '#include "n.h"', "system") for name in ("a", "b", "c")]
    for op, body in zip(ops, ("oops", "2", "3")):
        (op / "n.h").write_text(f"inline int n() {{ return {body}; }}")
    watched.hold()
    clients = [kiln.start(ops[0])]
    watched.wait_for(1)
    clients += [kiln.start(op) for op in ops[1:]]
    wait_for_connections(kiln, 3)
    watched.release()
    assert [client.communicate()[0] for client in clients] == ["", "2\n", "3\n"]


def test_compiles_run_in_parallel_up_to_the_limit_and_hits_pass_them(kiln, watched):
    warm = kiln.op("100", "warm")
    kiln.load(warm)
    watched.hold()
    clients = [
        kiln.start(kiln.op(str(n), f"op{n}", compiler="system"), MAX_JOBS=2) for n in range(5)
    ]
    watched.wait_for(2)
    wait_for_connections(kiln, 5)
    assert kiln.value(warm) == 100
    assert len(watched.started()) == 2
    watched.release()
    assert [int(client.communicate()[0]) for client in clients] == list(range(5))


def test_a_daemon_and_a_command_on_one_store_compile_once(kiln, watched):
    op = kiln.op("8", compiler="system")
    watched.hold()
    prewarm = kiln.node.start(COMMAND, "prewarm", op)
    watched.wait_for(1)
    client = kiln.start(op)
    assert "waiting for another process's build of op" in client.stderr.readline()
    watched.release()
    assert client.communicate()[0] == "8\n"
    assert prewarm.wait() == 0
    assert len(watched.started()) == 1


@pytest.mark.extended
def test_a_hung_compiler_is_reported_then_stopped_with_its_children(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.does("before", 'sleep 600 & echo $! >> "$here/started"; wait')
    errors = kiln.start(op, OPKILN_COMPILE_TIMEOUT=6).communicate()[1]
    assert "opkiln: compiling op for " in errors
    assert "did not finish in 6 s" in errors and "OPKILN_COMPILE_TIMEOUT" in errors
    assert len(watched.started()) == 2
    wait_until(lambda: not any(map(is_running, watched.started())))
    watched.does("before", "")
    assert kiln.value(op) == 1


def test_a_killed_compiler_is_not_remembered_as_a_source_error(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.hold()
    client = kiln.start(op)
    kill(watched.wait_for(1))
    assert "killed, most likely for lack of memory" in client.communicate()[1]
    watched.release()
    assert kiln.value(op) == 1


def test_a_compiler_that_prints_without_end_is_stopped(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.does("before", "yes noise")
    message = kiln.error(op)
    assert "printed over 64 MiB" in message and "noise" in message and len(message) < 100_000
    watched.does("before", "")
    assert kiln.value(op) == 1


def test_a_hung_compiler_does_not_keep_the_only_core(kiln, watched):
    watched.does("before", "sleep 600")
    client = kiln.start(kiln.op("1", compiler="system"), MAX_JOBS=1)
    hung = watched.wait_for(1)
    assert kiln.value(kiln.op("2", "other"), {"MAX_JOBS": 1}) == 2
    assert is_running(hung)
    client.kill()
    client.communicate()


def test_another_compiler_does_not_wait_for_one_that_hangs(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.hold()
    client = kiln.start(op)
    watched.wait_for(1)
    assert kiln.value(op, {"CXX": "g++"}) == 1
    client.kill()
    client.communicate()


def test_a_build_ends_with_the_last_who_waits_for_it(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.does("before", "while :; do :; done")
    first, second = kiln.crowd(op, 2)
    compiler = watched.wait_for(1)
    wait_for_connections(kiln, 2)
    first.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in first.communicate()[1]
    time.sleep(0.5)
    assert is_running(compiler)
    second.kill()
    second.communicate()
    wait_until(lambda: not is_running(compiler))
    assert watched.started() == [compiler]


def test_a_load_that_gives_up_in_the_queue_compiles_nothing(kiln, watched):
    watched.does("before", 'while [ ! -e "$here/go" ]; do :; done')
    running = kiln.start(kiln.op("1", compiler="system"), MAX_JOBS=1)
    watched.wait_for(1)
    queued = kiln.start(kiln.op("2", "queued", compiler="system"), MAX_JOBS=1)
    wait_for_connections(kiln, 2)
    queued.kill()
    queued.communicate()
    wait_until(lambda: "nobody waits for queued" in kiln.log())
    watched.path.with_name("go").touch()
    assert (running.communicate()[0], len(watched.started())) == ("1\n", 1)


def test_one_callers_limit_holds_up_nobody_else(kiln, watched):
    watched.does("before", "while :; do :; done")
    limited = [kiln.start(kiln.op(str(n), f"op{n}", compiler="system"), MAX_JOBS=1) for n in (1, 2)]
    watched.wait_for(1)
    wait_for_connections(kiln, 2)
    assert kiln.value(kiln.op("3", "free"), {"MAX_JOBS": 4}) == 3
    assert len(watched.started()) == 1
    for client in limited:
        client.kill()
        client.communicate()


def test_a_header_that_is_mended_during_its_failing_build_gets_a_new_one(kiln, watched):
    op = kiln.op("N", head='#include "n.h"', compiler="system")
    (op / "n.h").write_text("#define N oops")
    # The first compile has failed, and has yet to exit.
    watched.does("before", 'g++ "$@" || { touch "$here/failed"; sleep 600; }; exit 0')
    failing = kiln.start(op)
    wait_until(watched.path.with_name("failed").exists)
    (op / "n.h").write_text("#define N 2")
    assert kiln.value(op) == 2
    failing.kill()
    failing.communicate()


def test_ranks_share_a_build_that_cannot_be_cached(kiln, watched):
    watched.hold()
    clients = kiln.crowd(kiln.op("sizeof __DATE__", compiler="system"), 4)
    watched.wait_for(1)
    wait_for_connections(kiln, 4)
    watched.release()
    assert [client.communicate()[0] for client in clients] == ["12\n"] * 4
    assert len(watched.started()) == 1
