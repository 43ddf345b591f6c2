"""A daemon that serves for long does not grow."""

import itertools
import os
import socket
import time
from pathlib import Path

import opkiln
import pytest
from support.loads import long_trial
from support.node import wait_until

pytestmark = pytest.mark.unsanitized

MIB = 1 << 20
IDLE_THREADS = 2


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def at_rest(kiln):
    """The daemon's resident bytes and descriptors, once it has nothing to do."""
    pid = kiln.status()["pid"]
    wait_until(lambda: len(os.listdir(f"/proc/{pid}/task")) == IDLE_THREADS)
    readings = [None]
    while len(readings) < 3 or readings[-1] != readings[-2]:
        readings.append((resident_bytes(pid), len(os.listdir(f"/proc/{pid}/fd"))))
        time.sleep(0.6)
    return readings[-1]


def mixed_loads(kiln):
    """Hits of each kind, failures and hang-ups, from ever new environments and folders."""
    kiln.node.write("inc/n.h", "#define N 7")
    own = kiln.op("N", head='#include "../inc/n.h"')
    system = kiln.op("8", "system", compiler="system")
    kernel = kiln.node.write("k.cu", "__global__ void fill(float* x) { *x = 1; }")
    address = kiln.status()["socket"]

    def fail():
        with pytest.raises(opkiln.Error):
            opkiln.load_op("no_such_op")
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(address)
            peer.sendall(b"OPKN")

    def is_right(op, value):
        assert opkiln.load_op(op).value() == value

    loads = [
        lambda: opkiln.load_op("cpu_adam").step,
        lambda: is_right(own, 7),
        lambda: is_right(system, 8),
        lambda: opkiln.load_op(kernel).fill,
        fail,
    ]
    for number, load in enumerate(itertools.cycle(loads)):
        os.environ["SLURM_JOB_ID"] = str(number)
        if number % 997 == 0:
            is_right(kiln.op(number, f"new{number}"), number)
        load()
        yield


@pytest.mark.parametrize("loads", [3000, long_trial(100_000)])
def test_memory_and_descriptors_stay_flat(kiln, monkeypatch, loads):
    for name, value in {**kiln.node.env, "SLURM_JOB_ID": ""}.items():
        monkeypatch.setenv(name, value)
    work = mixed_loads(kiln)

    def after(count):
        for _ in range(count):
            next(work)
        return *at_rest(kiln), len(os.listdir("/proc/self/fd"))

    early_bytes, early_files, early_own_files = after(loads // 10)
    late_bytes, late_files, late_own_files = after(loads - loads // 10)
    print(f"{early_bytes / MIB:.1f} MiB and {early_files} descriptors after {loads // 10} loads")
    print(f"{late_bytes / MIB:.1f} MiB and {late_files} descriptors after {loads}")
    assert kiln.log().count(" started\n") == 1
    assert late_bytes < min(early_bytes + 2 * MIB, 30 * MIB)
    assert late_files <= early_files + 2  # The flush may have opened one more reader.
    assert late_own_files <= early_own_files


def test_memory_is_given_back_after_large_ops(kiln):
    op = kiln.op("table[1]", head="char table[24 << 20] = {1, 2};")
    assert [client.communicate()[0] for client in kiln.crowd(op, 8)] == ["2\n"] * 8
    daemon = kiln.status()["pid"]
    wait_until(lambda: resident_bytes(daemon) < 30 * MIB)
