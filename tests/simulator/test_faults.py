"""The simulator catches a planted fault of each kind in a kernel, and passes the kernel without."""

import ctypes
import struct

import numpy as np
import pytest
from support.devices import SimulatedGpu
from support.driver import DriverError

NONE, NO_BARRIER, OVERRUN, UNDERRUN, SHARED_OVERRUN, MISALIGNED, LATE = range(7)
REVERSE = {"static": "_Z7reverseILb0EEvPf5Fault", "dynamic": "_Z7reverseILb1EEvPf5Fault"}


def reported(pattern):
    return pytest.raises(DriverError, match=rf"{pattern}.* at kernels\.cu:\d+")


@pytest.mark.parametrize(
    ("memory", "fault", "report"),
    [
        ("static", OVERRUN, r"offset 256 from 256 bytes of global memory; in thread \(63, 0, 0\)"),
        ("static", UNDERRUN, "offset -4 from 256 bytes of global"),
        ("static", SHARED_OVERRUN, "offset 256 from 256 bytes of shared"),
        ("dynamic", SHARED_OVERRUN, "offset 256 from 256 bytes of shared"),
    ],
)
def test_access_one_element_outside(gpu, kernel, memory, fault, report):
    x, reverse = gpu.tensor(np.arange(64)), kernel(REVERSE[memory])
    with reported(f"ILLEGAL_ADDRESS.*{report}"):
        reverse(x, fault, block=64, shared=256)
    # Unlike a real GPU, it goes on working, so one faulty kernel fails one test.
    reverse(x, NONE, block=64, shared=256)
    assert gpu.read(x)[0] == 63


def test_access_outside_local_memory(gpu, kernel):
    x = gpu.tensor([1], "int32")
    kernel("pick_local")(x, 39)
    assert gpu.read(x) == 39 * 39
    with reported("offset 160 from 160 bytes of local"):
        kernel("pick_local")(x, 40)


def test_misaligned_load(gpu, kernel):
    x = gpu.tensor([1, 2, 3, 4, 5])
    kernel("sum_four")(x, NONE)
    assert gpu.read(x)[0] == 10
    with reported("MISALIGNED_ADDRESS.*a read of 16 bytes"):
        kernel("sum_four")(x, MISALIGNED)


def test_fresh_memory_is_uninitialised_and_freed_memory_is_gone(gpu, kernel):
    address, y = gpu.driver.get("cuMemAlloc_v2", 4), gpu.zeros(1)
    with reported("uninitialised global memory"):
        kernel("saxpy")(address, y, 1, 1.0)
    gpu.driver.call("cuMemFree_v2", address)
    with reported("ILLEGAL_ADDRESS"):
        kernel("saxpy")(address, y, 1, 1.0)


def test_pointers_inside_a_struct_must_be_on_this_gpu(gpu, kernel):
    def number(*addresses):
        rows = struct.pack(f"{len(addresses)}Q", *addresses).ljust(800)
        kernel("number_rows")(5, rows + struct.pack("i4x", len(addresses)))

    near, far, host = gpu.zeros(1), SimulatedGpu(gpu.driver, 1).zeros(1), ctypes.c_float()
    number(near.memory.address, near.memory.address)
    assert gpu.read(near) == 6
    with reported("from 4 bytes on GPU 1"):
        number(near.memory.address, far.memory.address)
    with reported("not allocated device memory"):
        number(ctypes.addressof(host))


@pytest.mark.parametrize("memory", REVERSE)
def test_a_missing_barrier_reads_what_is_not_yet_there(gpu, kernel, memory):
    with reported("uninitialised shared memory"):
        kernel(REVERSE[memory])(gpu.zeros(64), NO_BARRIER, block=64, shared=256)


@pytest.mark.parametrize("distance", [1, 32], ids=["within a warp", "between warps"])
@pytest.mark.parametrize("fault", [NO_BARRIER, LATE], ids=["after a write", "after a read"])
def test_a_race_in_shared_memory(gpu, kernel, distance, fault):
    x, swap_twice = gpu.zeros(64, "int32"), kernel("swap_twice")
    for _ in ("one order of warps", "the other"):
        with reported("a race in shared memory"):
            swap_twice(x, distance, fault, block=64)
    swap_twice(x, distance, NONE, block=64)
    assert gpu.read(x).tolist() == list(range(200, 264))


def test_a_result_that_depends_on_the_order_of_blocks_changes(gpu, kernel):
    results = [gpu.zeros(1, "int32") for _ in range(2)]
    for x in results:
        kernel("note_last_block")(x, grid=3)
    assert {gpu.read(x).item() for x in results} == {0, 2}


@pytest.mark.parametrize(("in_shuffle", "report"), [(1, "deadlock"), (0, "different barriers")])
def test_divergence(gpu, kernel, in_shuffle, report):
    with reported(report):
        kernel("diverge")(gpu.zeros(1, "int32"), in_shuffle, block=32)


def test_waiting_for_a_block_that_cannot_start(gpu, kernel):
    """With so much shared memory, 16 blocks fit on the GPU."""
    tensors = [gpu.zeros(size, "int32") for size in (1, 1, 17)]
    with reported("deadlock"):
        kernel("take_turns")(*tensors, grid=17, shared=48 << 10)


def test_an_asynchronous_copy_that_is_not_awaited(gpu, kernel):
    x = gpu.tensor(np.arange(32), "int32")
    kernel("copy_through_shared")(x, NONE, block=32)
    assert gpu.read(x).tolist() == list(range(31, -1, -1))
    with reported("uninitialised shared memory"):
        kernel("copy_through_shared")(x, NO_BARRIER, block=32)


def test_the_wrong_phase_of_an_mbarrier(gpu, kernel):
    x = gpu.zeros(4, "int32")
    kernel("trade")(x, NONE, grid=4)
    assert gpu.read(x).tolist() == [1, 0, 3, 2]
    with reported("(a race in|uninitialised) shared memory"):
        kernel("trade")(x, NO_BARRIER, grid=2)
