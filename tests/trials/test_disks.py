"""Full, read-only, noexec, deleted and ruined stores: the load works, or one message says why."""

import os
import random
import shutil
import signal
import threading
from contextlib import suppress

import pytest
from support.compilers import kill
from support.container import as_root
from support.loads import NUMBERED, failure_of, load_number, long_trial
from support.node import wait_until

STORE = "/home/.cache/opkiln"


def fill(box, folder):
    with suppress(OSError), open(box.inside(folder) / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


@as_root
@pytest.mark.parametrize("has_store", [False, True])
def test_a_full_disk_under_the_store(box, has_store):
    box.mount("/home", "size=2m")
    if has_store:
        assert load_number(box, 1) == ""
        box.opkiln("daemon", "stop")
    fill(box, "/home")
    warning = load_number(box, 2)
    assert warning.count("\n") == 1 and STORE in warning and "OPKILN_CACHE_DIR" in warning
    assert "full" in warning or "No space" in warning
    if has_store:
        load_number(box, 1, OPKILN_NO_COMPILE=1)
    box.inside("/home/filler").unlink()
    assert load_number(box, 3) == ""
    assert load_number(box, 3, OPKILN_NO_COMPILE=1) == ""
    box.opkiln("verify")


@as_root
@pytest.mark.parametrize("compiler", ["auto", "system"])
def test_a_full_tmp(box, compiler):
    box.mount("/scratch", "size=1m")
    fill(box, "/scratch")
    assert load_number(box, 1, compiler, TMPDIR="/scratch") == ""
    assert load_number(box, 2, compiler, TMPDIR="/gone") == ""
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):
        box.remount(folder, "size=1m")
        fill(box, folder)
    assert load_number(box, 1, compiler) == ""
    message = failure_of(box, 3, compiler)
    assert "No space left" in message and "TMPDIR" in message
    box.mount("/roomy")
    assert load_number(box, 3, compiler, TMPDIR="/roomy") == ""


@as_root
def test_a_disk_that_fills_during_a_compile(box):
    for folder in ("/tmp", "/var/tmp", "/dev/shm"):
        box.remount(folder, "size=1m")
    box.write("big.cpp", 'char table[4 << 20] = {1}; extern "C" int at(int i) { return table[i]; }')
    errors = box.python("import opkiln; opkiln.load_op('big.cpp')", status=1).stderr
    assert "No space left" in errors and "TMPDIR" in errors


@as_root
def test_a_read_only_store(box):
    assert load_number(box, 1, OPKILN_CACHE_DIR=STORE) == ""
    box.opkiln("daemon", "stop")
    box.remount("/home", "ro")
    assert load_number(box, 1, OPKILN_CACHE_DIR=STORE, OPKILN_NO_COMPILE=1) == ""
    warning = load_number(box, 2, OPKILN_CACHE_DIR=STORE)
    assert warning.count("\n") == 1
    assert "Read-only file system" in warning and "OPKILN_CACHE_DIR" in warning


@as_root
def test_a_default_store_that_is_read_only_still_serves_what_it_has(box):
    load_number(box, 1)
    box.opkiln("daemon", "stop")
    box.remount("/home", "ro")
    assert load_number(box, 1, OPKILN_NO_COMPILE=1) == ""
    assert load_number(box, 2) == ""
    assert load_number(box, 2, OPKILN_NO_COMPILE=1) == ""


@as_root
@pytest.mark.parametrize("compiler", ["auto", "system"])
def test_nothing_writable_allows_programs(box, compiler):
    for folder in ("/home", "/tmp", "/var/tmp", "/dev/shm"):
        box.remount(folder, "noexec")
    assert load_number(box, 1, compiler) == ""
    assert load_number(box, 1, compiler, OPKILN_NO_COMPILE=1) == ""


def delete(store, choose):
    shutil.rmtree(store, ignore_errors=True)


def overwrite(store, choose):
    name = choose.choice(["store.db", "store.db", "store.db-wal", "store.db-shm"])
    with suppress(FileNotFoundError), open(store / name, "r+b") as file:
        size = os.fstat(file.fileno()).st_size
        start = choose.choice([0, choose.randrange(size + 1)])
        file.seek(start)
        file.write(choose.randbytes(choose.choice([size - start, 64])))


def truncate(store, choose):
    with suppress(FileNotFoundError):
        name = choose.choice(["store.db", "store.db-wal", "store.db-shm"])
        os.truncate(store / name, choose.choice([0, 5000]))


# SQLite maps store.db-shm, so cutting that short is a SIGBUS. Clients start another daemon.
KILLS_THE_DAEMON = pytest.param(truncate, marks=pytest.mark.unsanitized)


@pytest.mark.parametrize("rounds", [8, long_trial(200)])
@pytest.mark.parametrize("harm", [delete, overwrite, KILLS_THE_DAEMON])
def test_a_store_that_is_harmed_while_in_use(node, harm, rounds):
    code = f"""
        import itertools, opkiln
        for number in itertools.cycle(range(3)):
            op = opkiln.load_op("op.cpp", source={NUMBERED!r}, defines={{"N": number}})
            assert op.value() == number
            print(flush=True)
    """
    clients = [node.start_python(code) for _ in range(2)]
    loads, choose = [], random.Random(4)
    warnings = []
    for client in clients:
        threading.Thread(target=loads.extend, args=[client.stdout], daemon=True).start()
        threading.Thread(target=warnings.extend, args=[client.stderr], daemon=True).start()
    try:
        for _ in range(rounds):
            enough = len(loads) + choose.randrange(4, 200)
            wait_until(lambda n=enough: len(loads) > n or any(c.poll() for c in clients))
            harm(node.store, choose)
        assert not any(client.poll() for client in clients), "".join(warnings)
    finally:
        for client in clients:
            client.kill()
            client.wait()
    print(f"{len(loads)} loads, {len(warnings)} warnings: {set(warnings)}")
    load_number(node, 7)
    assert load_number(node, 8) == ""
    assert load_number(node, 8, OPKILN_NO_COMPILE=1) == ""


def test_what_a_killed_build_leaves_goes_with_the_next(kiln, watched):
    scratch = kiln.node.write("tmp/other", "").parent
    kiln.node.env["TMPDIR"] = str(scratch)
    watched.hold()
    client = kiln.start(kiln.op("1", compiler="system"))
    watched.wait_for(1)
    assert kiln.value(kiln.op("2", "beside"), {"MAX_JOBS": 2}) == 2
    daemon = kiln.status()["pid"]
    os.kill(daemon, signal.SIGSTOP)  # Or it would tidy up once the client has gone.
    client.kill()
    client.communicate()
    kill(daemon)
    assert len(list(scratch.glob("opkiln-*/*"))) == 1
    assert kiln.value(kiln.op("3", "next")) == 3
    assert not list(scratch.glob("opkiln-*/*"))
