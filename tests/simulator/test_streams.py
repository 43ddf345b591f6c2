"""The simulator keeps the order of streams, and the rules of graph capture."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.driver import DriverError

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


@pytest.fixture
def streams(driver):
    return [driver.stream(blocking=False) for _ in range(3)]


def follow(driver, later, earlier):
    event = driver.get("cuEventCreate", 0)
    driver.call("cuEventRecord", event, earlier)
    driver.call("cuStreamWaitEvent", later, event, 0)
    return event


@pytest.mark.parametrize("order", ["event", "chain", "stream", "context", "query"])
def test_what_orders_two_streams(gpu, kernel, streams, order):
    driver, (first, second, third) = gpu.driver, streams
    x, increment = gpu.zeros(1, "int32"), kernel("increment")
    increment(x, stream=first)
    {
        "event": lambda: follow(driver, second, first),
        "chain": lambda: (follow(driver, third, first), follow(driver, second, third)),
        "stream": lambda: driver.call("cuStreamSynchronize", first),
        "context": lambda: driver.call("cuCtxSynchronize"),
        "query": lambda: driver.call("cuEventQuery", follow(driver, third, first)),
    }[order]()
    increment(x, stream=second)
    assert gpu.read(x) == 2


def test_an_event_orders_only_what_came_before_it(gpu, kernel, streams):
    x, increment = gpu.zeros(1, "int32"), kernel("increment")
    follow(gpu.driver, streams[1], streams[0])
    increment(x, stream=streams[0])
    with pytest.raises(DriverError, match=r"a race between streams.*by increment.*by increment"):
        increment(x, stream=streams[1])


def test_streams_may_share_what_they_only_read(gpu, kernel, streams):
    x, saxpy, outputs = gpu.zeros(1), kernel("saxpy"), [gpu.zeros(1), gpu.zeros(1)]
    for stream, y in zip(streams, outputs):
        saxpy(x, y, 1, 1.0, stream=stream)
    with pytest.raises(DriverError, match=r"the write by increment.*the read by saxpy"):
        kernel("increment")(x, stream=streams[0])


def test_the_legacy_stream_waits_only_for_blocking_ones(gpu, kernel, streams):
    x, increment = gpu.zeros(1, "int32"), kernel("increment")
    for stream in (gpu.driver.stream(), 0, gpu.driver.stream(), 0):
        increment(x, stream=stream)
    with pytest.raises(DriverError, match="a race between streams"):
        increment(x, stream=streams[0])


def test_memory_is_not_freed_under_another_streams_work(gpu, kernel, streams):
    address = gpu.driver.get("cuMemAllocAsync", 4, streams[0])
    follow(gpu.driver, streams[1], streams[0])
    kernel("note_last_block")(address, stream=streams[1])
    with pytest.raises(DriverError, match="the write by freeing it"):
        gpu.driver.call("cuMemFreeAsync", address, streams[0])


def test_a_copy_to_pinned_memory_arrives_when_the_host_has_waited(gpu, streams):
    x, pinned = gpu.tensor([7], "int32"), gpu.driver.get("cudaHostAlloc", 4, 0)
    value = ctypes.c_int.from_address(pinned)
    value.value = 0
    gpu.driver.call("cuMemcpyDtoHAsync_v2", pinned, x.memory.address, 4, streams[0])
    assert value.value == 0
    gpu.driver.call("cuStreamSynchronize", streams[0])
    assert value.value == 7


def test_captured_work_runs_only_when_replayed(gpu, kernel, streams):
    x, increment = gpu.zeros(1, "int32"), kernel("increment")
    with gpu.driver.capturing(streams[0]) as replay:
        increment(x, stream=streams[0])
        follow(gpu.driver, streams[1], streams[0])
        increment(x, stream=streams[1])
        follow(gpu.driver, streams[0], streams[1])
    assert gpu.read(x) == 0
    replay()
    replay()
    assert gpu.read(x) == 4


@pytest.mark.parametrize(
    "mistake", ["allocate", "stream", "context", "load", "legacy stream", "outside event"]
)
def test_what_breaks_a_capture(gpu, kernel, streams, mistake):
    driver, saxpy, stream = gpu.driver, kernel("saxpy"), gpu.driver.stream()
    make = {
        "allocate": lambda: driver.get("cuMemAlloc_v2", 4),
        "stream": lambda: driver.call("cuStreamSynchronize", stream),
        "context": lambda: driver.call("cuCtxSynchronize"),
        "load": lambda: kernel("saxpy"),
        "legacy stream": lambda: saxpy(0, 0, 0, 0.0),
        "outside event": lambda: follow(driver, stream, streams[0]),
    }[mistake]
    refused = pytest.raises(DriverError, match="being captured")
    with pytest.raises(DriverError, match="INVALIDATED"), driver.capturing(stream), refused:
        make()


def test_a_capture_must_begin_on_a_real_stream_and_end_joined(gpu, kernel, streams):
    with pytest.raises(DriverError, match="legacy stream cannot"), gpu.driver.capturing(0):
        pass
    saxpy = kernel("saxpy")
    with pytest.raises(DriverError, match="UNJOINED"), gpu.driver.capturing(streams[0]):
        follow(gpu.driver, streams[1], streams[0])
        saxpy(0, 0, 0, 0.0, stream=streams[1])


@pytest.mark.parametrize(
    ("mode", "allows_others", "allows_own"),
    [(GLOBAL, False, False), (THREAD_LOCAL, True, False), (RELAXED, True, True)],
)
def test_the_modes_of_capture(gpu, streams, mode, allows_others, allows_own):
    driver = gpu.driver

    def allocate():
        with driver.current(0):
            driver.get("cuMemAlloc_v2", 4)

    def survives(action):
        try:
            with driver.capturing(streams[0], mode):
                action()
        except DriverError as error:
            assert "INVALIDATED" in str(error)
            return False
        return True

    assert survives(lambda: ThreadPoolExecutor().submit(allocate).result()) == allows_others
    assert survives(allocate) == allows_own
