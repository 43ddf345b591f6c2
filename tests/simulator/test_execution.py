"""The simulator computes what a GPU would, counts the work, and keeps a GPU's limits."""

import numpy as np
import pytest
from support.driver import DriverError

TENSOR_CORES = """
    .version 8.0
    .target sm_90
    .address_size 64
    .entry multiply() {
      .reg .b32 %r<4>;
      ret;
      mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r0, %r1}, {%r2}, {%r3}, {%r0, %r1};
    }
"""


@pytest.mark.parametrize("target", ["sm_90", "compute_75"])
def test_runs_a_kernel(gpu, kernel, target):
    x, y = gpu.tensor(np.arange(300)), gpu.tensor(np.ones(300))
    kernel("saxpy", target)(x, y, 299, 2.0, grid=3, block=128)
    assert gpu.read(y).tolist() == [*(1 + 2 * np.arange(299)), 1]


def test_counts(gpu, kernel):
    x, y, saxpy = gpu.zeros(64), gpu.zeros(64), kernel("saxpy")
    with gpu.driver.recording() as calls:
        for threads in (1, 64):
            saxpy(x, y, 64, 2.0, block=threads)
    one, many = calls.launches()
    assert 10 < one["warp_instructions"] == one["thread_instructions"] < 30
    assert many["warp_instructions"] == 2 * one["warp_instructions"]
    assert many["thread_instructions"] == 64 * one["thread_instructions"]
    assert [many[key] for key in ("loaded_bytes", "stored_bytes", "sectors")] == [512, 256, 24]


def test_shuffles_votes_and_atomics(gpu, kernel):
    out, counter = gpu.empty((12, 64), "int32"), gpu.zeros(1, "int32")
    kernel("collectives")(out, counter, block=(16, 4, 1))
    t = np.arange(64)
    expected = np.broadcast_arrays(
        *(t // 8 * 8 + 3, np.where(t % 16 < 2, t, t - 2), np.where(t % 32 < 27, t + 5, t)),
        *(t ^ 9, t ^ 1, np.where(t < 32, 32, 8), t >= 32, t < 32, 16, 0, 1, 8),
    )
    assert np.array_equal(gpu.read(out), expected)
    assert gpu.read(counter) == t.sum()


def test_threads_and_blocks_can_wait_for_each_other(gpu, kernel):
    total, lock, done = (gpu.zeros(size, "int32") for size in (1, 1, 3))
    kernel("take_turns")(total, lock, done, grid=3, block=40)
    assert gpu.read(total) == 120 and gpu.read(done).all()


def test_calls_through_pointers_and_printf(gpu, kernel, capfd):
    x = gpu.zeros(6, "int32")
    kernel("call")(x, block=6)
    assert gpu.read(x).tolist() == [0, 4, 4, 12, 8, 20]
    assert capfd.readouterr().out == "50% of seven is 3.5\n"


def test_an_unknown_instruction_is_an_error_unless_the_launch_may_be_dropped(gpu, kernel):
    multiply, increment = kernel("multiply", ptx=TENSOR_CORES), kernel("increment")
    with pytest.raises(DriverError, match=r"does not know this instruction: mma\.sync.*line 8"):
        multiply()
    x = gpu.zeros(1, "int32")
    for mode, dropped in ("run-or-drop", ["multiply"]), ("drop", ["multiply", "increment"]):
        with gpu.driver.launching(mode), gpu.driver.recording() as calls:
            multiply()
            increment(x)
        assert [call["kernel"] for call in calls if "dropped" in call] == dropped
        assert gpu.read(x) == 1


@pytest.mark.parametrize(
    ("shape", "report"),
    [
        ({"grid": (1, 65536, 1)}, "grid y is 65536"),
        ({"grid": 0}, "grid x is 0"),
        ({"block": (1, 1, 65)}, "block z is 65"),
        ({"block": (43, 3, 1)}, "129 threads exceed the kernel's bound of 128"),
    ],
)
def test_launch_limits(kernel, shape, report):
    with pytest.raises(DriverError, match=f"INVALID_VALUE: {report}"):
        kernel("saxpy")(0, 0, 0, 0.0, **shape)


def test_largest_grid_y(gpu, kernel):
    x = gpu.zeros(1, "int32")
    kernel("increment")(x, grid=(1, 65535, 1))
    assert gpu.read(x) == 65535


def test_large_shared_memory_needs_opting_in(gpu, kernel):
    x, reverse = gpu.zeros(64), kernel("_Z7reverseILb0EEvPf5Fault")
    reverse(x, 0, block=64, shared=48 * 1024 - 256)
    with pytest.raises(DriverError, match="opted in"):
        reverse(x, 0, block=64, shared=48 * 1024 - 255)
    with pytest.raises(DriverError, match="exceed the GPU's"):
        gpu.driver.call("cuFuncSetAttribute", reverse.handle, 8, 227 * 1024 - 255)
    gpu.driver.call("cuFuncSetAttribute", reverse.handle, 8, 227 * 1024 - 256)
    reverse(x, 0, block=64, shared=227 * 1024 - 256)


def test_too_few_arguments(kernel):
    with pytest.raises(DriverError, match="the kernel has 4 parameters"):
        kernel("saxpy")(0, 0, 0)


def test_kernels_and_streams_belong_to_a_gpu(gpu, kernel):
    saxpy = kernel("saxpy")
    with pytest.raises(DriverError, match="a stream of GPU 1 is used on GPU 0"):
        saxpy(0, 0, 0, 0.0, stream=gpu.driver.stream(1))
    with gpu.driver.current(1), pytest.raises(DriverError, match="a kernel of GPU 0"):
        saxpy(0, 0, 0, 0.0)
