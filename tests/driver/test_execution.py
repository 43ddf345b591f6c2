"""The test driver computes what a GPU would, and catches planted faults."""

import ctypes
import struct

import numpy as np
import pytest
from support.devices import SimulatedGpu
from support.driver import DriverError

NONE, NO_BARRIER, OVERRUN, UNDERRUN, SHARED_OVERRUN, MISALIGNED = range(6)
REVERSE = {"static": "_Z7reverseILb0EEvPf5Fault", "dynamic": "_Z7reverseILb1EEvPf5Fault"}


def as_bytes(argument):
    if hasattr(argument, "memory"):
        return struct.pack("Q", argument.memory.address)
    if isinstance(argument, bytes):
        return argument
    return struct.pack("f" if isinstance(argument, float) else "q", argument)


class Kernel:
    def __init__(self, driver, image, symbol):
        self.driver = driver
        module = driver.get("cuModuleLoadData", image)
        self.handle = driver.get("cuModuleGetFunction", module, symbol.encode())

    def __call__(self, *arguments, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0):
        values = [as_bytes(argument) for argument in arguments]
        addresses = (ctypes.c_char_p * (len(values) + 1))(*values)
        self.driver.call("cuLaunchKernel", self.handle, *grid, *block, shared, stream, addresses, 0)


@pytest.fixture
def kernel(gpu, image):
    return lambda symbol, target="sm_90": Kernel(gpu.driver, image(target), symbol)


@pytest.mark.parametrize("target", ["sm_90", "compute_75"])
def test_runs_a_kernel(gpu, kernel, target):
    x, y = gpu.tensor(np.arange(300)), gpu.tensor(np.ones(300))
    kernel("saxpy", target)(x, y, 299, 2.0, grid=(3, 1, 1), block=(128, 1, 1))
    assert gpu.read(y).tolist() == [*(1 + 2 * np.arange(299)), 1]


def test_shuffles_votes_and_atomics(gpu, kernel):
    out, counter = gpu.empty((11, 64), "int32"), gpu.zeros(1, "int32")
    kernel("collectives")(out, counter, block=(16, 4, 1))
    t = np.arange(64)
    expected = np.broadcast_arrays(
        *(t // 8 * 8 + 3, np.where(t % 16 < 2, t, t - 2), np.where(t % 32 < 27, t + 5, t)),
        *(t ^ 9, t ^ 1, np.where(t < 32, 32, 8), t >= 32, t < 32, 16, 0, 1),
    )
    assert np.array_equal(gpu.read(out), expected)
    assert gpu.read(counter) == t.sum()


@pytest.mark.parametrize("memory", REVERSE)
def test_missing_barrier_reads_poison(gpu, kernel, memory):
    values = np.arange(128).reshape(2, 64)
    right, wrong = gpu.tensor(values), gpu.tensor(values)
    for x, fault in ((right, NONE), (wrong, NO_BARRIER)):
        kernel(REVERSE[memory])(x, fault, grid=(2, 1, 1), block=(64, 1, 1), shared=256)
    assert np.array_equal(gpu.read(right), values[:, ::-1])
    assert np.isnan(gpu.read(wrong)).any(axis=1).all()


@pytest.mark.parametrize(("blocks", "launches"), [(2, 1), (1, 2)])
def test_missing_barrier_shows_whichever_warp_writes(gpu, kernel, blocks, launches):
    def results(fault):
        outputs = [gpu.zeros(64 * blocks) for _ in range(launches)]
        for x in outputs:
            kernel("broadcast")(x, fault, grid=(blocks, 1, 1), block=(64, 1, 1))
        return np.array([gpu.read(x) for x in outputs])

    assert (results(NONE) == 7).all()
    assert np.isnan(results(NO_BARRIER)).any()


@pytest.mark.parametrize(
    ("memory", "fault", "report"),
    [
        ("static", OVERRUN, r"offset 256 from 256 bytes on GPU 0.*thread \(63, 0, 0\)"),
        ("static", UNDERRUN, "offset -4 from 256 bytes"),
        ("static", SHARED_OVERRUN, "global-buffer-overflow"),
        ("dynamic", SHARED_OVERRUN, "WRITE of size 4"),
    ],
)
def test_access_one_element_outside(gpu, kernel, memory, fault, report):
    x, reverse = gpu.tensor(np.arange(64)), kernel(REVERSE[memory])
    with pytest.raises(DriverError, match=rf"(?s)ILLEGAL_ADDRESS.*{report}.*kernels\.cu:\d+"):
        reverse(x, fault, block=(64, 1, 1), shared=256)
    # Unlike a real GPU, it goes on working, so one faulty kernel fails one test.
    reverse(x, NONE, block=(64, 1, 1), shared=256)
    assert gpu.read(x)[0] == 63


def test_misaligned_load(gpu, kernel):
    x = gpu.tensor([1, 2, 3, 4, 5])
    kernel("sum_pack")(x, NONE)
    assert gpu.read(x)[0] == 10
    with pytest.raises(DriverError, match=r"MISALIGNED_ADDRESS.*16 byte alignment"):
        kernel("sum_pack")(x, MISALIGNED)


def test_undefined_behaviour(gpu, kernel):
    with pytest.raises(DriverError, match="signed integer overflow"):
        kernel("increment")(gpu.tensor([2**31 - 1], "int32"))


@pytest.mark.parametrize(("in_shuffle", "report"), [(1, "deadlock"), (0, "different barriers")])
def test_divergence(gpu, kernel, in_shuffle, report):
    with pytest.raises(DriverError, match=report):
        kernel("diverge")(gpu.zeros(1, "int32"), in_shuffle, block=(32, 1, 1))


def test_fresh_memory_is_poisoned_and_freed_memory_is_gone(gpu, kernel):
    address, y = gpu.driver.get("cuMemAlloc_v2", 4), gpu.zeros(1)
    kernel("saxpy")(address, y, 1, 1.0)
    assert np.isnan(gpu.read(y))
    gpu.driver.call("cuMemFree_v2", address)
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        kernel("saxpy")(address, y, 1, 1.0)


def test_pointers_inside_a_struct_must_be_on_this_gpu(gpu, kernel):
    def number(*rows):
        table = b"".join(map(as_bytes, rows)).ljust(800) + struct.pack("i4x", len(rows))
        kernel("number_rows")(5, table)

    near, far, host = gpu.zeros(1), SimulatedGpu(gpu.driver, 1).zeros(1), ctypes.c_float()
    number(near, near)
    assert gpu.read(near) == 6
    with pytest.raises(DriverError, match="from 4 bytes on GPU 1"):
        number(near, far)
    with pytest.raises(DriverError, match="not allocated device memory"):
        number(near, ctypes.addressof(host))


@pytest.mark.parametrize(
    ("shape", "report"),
    [
        ({"grid": (1, 65536, 1)}, "grid y is 65536"),
        ({"grid": (0, 1, 1)}, "grid x is 0"),
        ({"block": (1, 1, 65)}, "block z is 65"),
        ({"block": (43, 3, 1)}, "129 threads exceed the kernel's bound of 128"),
    ],
)
def test_launch_limits(kernel, shape, report):
    with pytest.raises(DriverError, match=f"INVALID_VALUE: {report}"):
        kernel("saxpy")(0, 0, 0, 0.0, **shape)


def test_largest_grid_y(kernel):
    kernel("saxpy")(0, 0, 0, 0.0, grid=(1, 65535, 1))


def test_large_shared_memory_needs_opting_in(gpu, kernel):
    x, reverse = gpu.zeros(64), kernel(REVERSE["static"])
    reverse(x, NONE, block=(64, 1, 1), shared=48 * 1024 - 256)
    with pytest.raises(DriverError, match="opted in"):
        reverse(x, NONE, block=(64, 1, 1), shared=48 * 1024 - 255)
    with pytest.raises(DriverError, match="exceed the GPU's"):
        gpu.driver.call("cuFuncSetAttribute", reverse.handle, 8, 227 * 1024 - 255)
    gpu.driver.call("cuFuncSetAttribute", reverse.handle, 8, 227 * 1024 - 256)
    reverse(x, NONE, block=(64, 1, 1), shared=227 * 1024 - 256)


def test_too_few_arguments(kernel):
    with pytest.raises(DriverError, match="the kernel has 4 parameters"):
        kernel("saxpy")(0, 0, 0)


@pytest.mark.parametrize(
    ("parameters", "report"),
    [
        ("float*, float*, int, float", "parameter 2 has 8 bytes in the image, but 4 in the source"),
        ("float*", "the image has 4 parameters, but the source 1"),
    ],
)
def test_parameters_are_checked_against_the_cubin(gpu, kernel, tmp_path, parameters, report):
    source = tmp_path / "other.cu"
    source.write_text(f"__global__ void saxpy({parameters}) {{}}")
    gpu.driver.add_source(source)
    with pytest.raises(DriverError, match=report):
        kernel("saxpy")(0, 0, 0, 0.0)


def test_functions_and_streams_belong_to_a_context(gpu, kernel):
    saxpy = kernel("saxpy")
    with pytest.raises(DriverError, match="a Stream of GPU 1 is used on GPU 0"):
        saxpy(0, 0, 0, 0.0, stream=gpu.driver.stream(1))
    with gpu.driver.current(1), pytest.raises(DriverError, match="a Function of GPU 0"):
        saxpy(0, 0, 0, 0.0)


def test_captured_work_runs_only_when_replayed(gpu, kernel):
    x, increment, stream = gpu.zeros(1, "int32"), kernel("increment"), gpu.driver.stream()
    with gpu.driver.capturing(stream) as replay:
        increment(x, stream=stream)
    assert gpu.read(x) == 0
    replay()
    replay()
    assert gpu.read(x) == 2


@pytest.mark.parametrize("mistake", ["allocate", "synchronise", "load", "default stream"])
def test_what_breaks_a_capture(gpu, kernel, mistake):
    saxpy, stream = kernel("saxpy"), gpu.driver.stream()
    make = {
        "allocate": lambda: gpu.driver.get("cuMemAlloc_v2", 4),
        "synchronise": lambda: gpu.driver.call("cuStreamSynchronize", stream),
        "load": lambda: kernel("saxpy"),
        "default stream": lambda: saxpy(0, 0, 0, 0.0),
    }[mistake]
    refused = pytest.raises(DriverError, match="being captured")
    with pytest.raises(DriverError, match="INVALIDATED"), gpu.driver.capturing(stream), refused:
        make()
