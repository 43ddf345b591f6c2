"""Order with the streams of DLPack producers, and first launches during a capture."""

from pathlib import Path

import numpy as np
import opkiln
import pytest
from support.devices import SimulatedGpu

LAUNCHER = Path(__file__).parent / "ops" / "launcher"

CALLS = {
    "launch": lambda op, x, y: op.saxpy[1, 4](x, y, 4, 12.0),
    "host function": lambda op, x, y: op.add_twelve_times(x, y, 4),
}


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op(LAUNCHER)


@pytest.fixture
def library(driver):
    """Makes a library of arrays with a stream of its own, which no other waits for."""
    return lambda: SimulatedGpu(driver, stream=driver.stream(blocking=False))


@pytest.mark.parametrize("call", CALLS)
def test_work_goes_to_the_first_arrays_stream_and_the_others_follow(driver, op, library, call):
    first, second = library(), library()
    x, y = first.tensor(np.ones(4)), second.zeros(4)
    with driver.recording() as calls:
        CALLS[call](op, x, y)
    assert [launch["stream"] for launch in calls.launches()] == [first.stream]
    assert not calls.waits()
    op.saxpy[1, 4, 0, second.stream](y, y, 4, 1.0)
    assert second.read(y).tolist() == [24] * 4


@pytest.mark.parametrize("call", CALLS)
def test_the_host_waits_for_a_library_that_does_not_name_its_stream(driver, op, call):
    gpu, unnamed = SimulatedGpu(driver, stream=None), driver.stream(blocking=False)
    x, y = gpu.tensor(np.ones(4)), gpu.zeros(4)
    CALLS[call](op, x, y)
    with driver.recording() as calls:
        op.saxpy[1, 4, 0, unnamed](y, y, 4, 1.0)
    assert not calls.waits()
    assert gpu.read(y).tolist() == [24] * 4


SCALING = """
    // %s
    %s float factor = 1;
    template <int N> __global__ void scale(float* x) { *x *= N * factor; }
"""


@pytest.mark.parametrize("kind", ["constexpr", "__constant__", "__device__"])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_kernel_can_be_loaded_during_a_capture(driver, kind, blocking):
    op = opkiln.load_op("scaling.cu", source=SCALING % (blocking, kind))
    gpu = SimulatedGpu(driver, stream=driver.stream(blocking=blocking))
    x = gpu.tensor([1])
    if kind == "__constant__":
        op.factor.set(10)
    with driver.current(0), driver.capturing(gpu.stream) as replay:
        op["scale<3>"][1, 1](x)
    replay()
    assert gpu.read(x) == (30 if kind == "__constant__" else 3)


def test_variables_do_not_move_during_a_capture_which_goes_on(driver, library):
    op, gpu = opkiln.load_op("scaling.cu", source=SCALING % ("moving", "__device__")), library()
    x = gpu.tensor([1])
    op["scale<2>"][1, 1](x)
    refused = pytest.raises(opkiln.Error, match=r"scale<3> now.*graph is being captured")
    with driver.current(0), driver.capturing(gpu.stream), refused:
        op["scale<3>"][1, 1](x)
    op["scale<3>"][1, 1](x)
    assert gpu.read(x) == 6
