"""What whole processes and the built-in ops ask of the driver. See also test_launching.py."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import opkiln
import pytest
from support import optim, toolchains
from support.devices import SimulatedGpu
from support.driver import environment, read_calls
from support.norms import NORMS, Case

LAUNCHER = Path(__file__).parent / "ops" / "launcher"

PRELUDE = f"""
        import os
        import opkiln
        from support.devices import SimulatedGpu
        from support.driver import Driver

        op, driver = opkiln.load_op({str(LAUNCHER)!r}), Driver()
        gpus = [SimulatedGpu(driver, index) for index in range(driver.get("cuDeviceGetCount"))]
"""


@pytest.fixture
def op(driver):
    return opkiln.load_op(LAUNCHER)


@pytest.fixture
def run(shared_node, tmp_path):
    """Runs Python with the GPUs and driver of the test's choice, and returns its driver calls."""

    def run_python(code, *machine, **variables):
        chosen = environment(*machine, log=tmp_path / "calls")
        shared_node.python(code, **{**chosen, **variables})
        return read_calls(tmp_path / "calls")

    return run_python


def test_a_new_thread_is_left_without_a_context(driver, op):
    gpu = SimulatedGpu(driver, 1)

    def work(y):
        op.add_twelve(y, 4)
        return gpu.read(y).tolist(), driver.get("cuCtxGetCurrent")

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, [gpu.zeros(4) for _ in range(8)]))
    assert results == [([12] * 4, 0)] * 8


def test_a_kernels_fault_reaches_the_caller(driver, op):
    with pytest.raises(opkiln.Error, match="ILLEGAL_ADDRESS"):
        op.add_twelve(SimulatedGpu(driver).zeros(4), 5)


@pytest.mark.parametrize("visible", [None, "1,0", "1"])
def test_each_gpu_of_a_mixed_box_gets_its_own_code(run, visible):
    code = """
        for gpu in gpus:
            x = gpu.tensor([2])
            op["inner::negate"][1, 1](x)
            assert gpu.read(x) == -2
    """
    calls = run(PRELUDE + code, "8.6,7.5", CUDA_VISIBLE_DEVICES=visible)
    targets = [["sm_86", "sm_75"][int(index)] for index in (visible or "0,1").split(",")]
    loads = [(call["context"], call["target"]) for call in calls.named("cuModuleLoadData")]
    assert loads == list(enumerate(targets))


def test_built_ins_on_the_cpu_leave_cuda_alone(run):
    code = """
        import numpy as np
        import opkiln

        p, g, m, v = np.ones((4, 8), np.float32)
        opkiln.load_op("cpu_adam").step(p, g, m, v, step=1, lr=0.1)
        opkiln.load_op("fused_optim").adam(p, g, m, v, step=2, lr=0.1)
        assert (p < 1).all()
    """
    assert run(code) == []


def test_the_daemon_and_its_compilers_leave_cuda_alone(make_node, tmp_path):
    node = make_node(**environment(log=tmp_path / "calls"))
    client = node.python(f"{PRELUDE}        op.add_twelve(gpus[0].zeros(4), 4); print(os.getpid())")
    assert node.stats()["compiles"] > 0
    assert {call["pid"] for call in read_calls(tmp_path / "calls")} == {int(client.stdout)}


def test_every_error_of_a_first_call_surfaces_and_can_be_retried(run):
    # In the order of their use, so that each is reached before its result is kept.
    code = """
        x = gpus[0].tensor([1, 2])
        for name in [
            "cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuDriverGetVersion",
            "cuDeviceGetAttribute", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuModuleLoadData",
            "cuModuleGetFunction", "cuFuncGetAttribute", "cuFuncSetAttribute", "cuLaunchKernel",
        ]:
            try:
                with driver.failing(**{name: "OUT_OF_MEMORY"}):
                    op.reverse[1, 2, 60000](x, 2, 2)
            except opkiln.Error as error:
                assert f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY" in str(error), error
            else:
                raise AssertionError(f"the failure of {name} was lost")
        op.reverse[1, 2, 60000](x, 2, 2)
        assert gpus[0].read(x).tolist() == [2, 1]
    """
    run(PRELUDE + code)


def test_errors_in_giving_back_surface_too(run):
    code = """
        for name in ["cuMemFreeAsync", "cuCtxPopCurrent_v2"]:
            y = gpus[0].zeros(4)
            try:
                with driver.failing(**{name: "OUT_OF_MEMORY"}):
                    op.add_twelve(y, 4)
            except opkiln.Error as error:
                assert f"{name} failed" in str(error), error
            else:
                raise AssertionError(f"the failure of {name} was lost")
    """
    run(PRELUDE + code)


def test_a_workspace_can_be_captured_on_a_driver_without_memory_pools(run):
    code = """
        gpu = SimulatedGpu(driver, stream=driver.stream())
        y = gpu.zeros(4)
        with driver.current(0):
            with driver.capturing(gpu.stream) as replay:
                op.add_twelve(y, 4)
            replay()
            replay()
        assert (gpu.read(y) == 24).all()
    """
    run(PRELUDE + code, "8.0", "11.1", OPKILN_NVRTC=toolchains.nvrtc("11.8"))


@pytest.fixture
def second_gpu(driver):
    return SimulatedGpu(driver, 1, driver.stream(1))


def capture(gpu, work):
    """GPU 0 is current meanwhile."""
    driver = gpu.driver
    with driver.current(gpu.index), driver.capturing(gpu.stream) as replay, driver.current(0):
        work()
    return replay


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.extended
def test_norms_can_be_captured(second_gpu, norm):
    case = Case(second_gpu, norm, 40, 256)
    replay = capture(second_gpu, lambda: (case.forward(), case.backward()))
    assert np.isnan(case.read("y")).all()
    replay()
    case.verify()


def test_work_stays_on_the_default_stream_of_a_current_green_context(driver, op):
    y = SimulatedGpu(driver).zeros(4)
    with driver.current(0, green=True):
        green = driver.get("cuCtxGetCurrent")
        with driver.recording() as calls:
            op.add_twelve(y, 4)
            op["inner::negate"][1, 1](y)
        assert driver.get("cuCtxGetCurrent") == green
    assert {(call["green"], call["stream"]) for call in calls.launches()} == {(True, 0)}
    assert SimulatedGpu(driver).read(y).tolist() == [-12, 12, 12, 12]


def test_a_green_context_of_another_gpu_is_left(driver, op):
    gpu = SimulatedGpu(driver, 1)
    y = gpu.zeros(4)
    with driver.current(0, green=True), driver.recording() as calls:
        op.add_twelve(y, 4)
    launches = calls.named("cuLaunchKernel")
    assert {(call["context"], call["green"]) for call in launches} == {(1, False)}
    assert gpu.read(y).tolist() == [12] * 4


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.extended
def test_norms_run_on_their_tensors_gpu_from_any_thread(driver, norm):
    here, in_thread = (Case(SimulatedGpu(driver, 1), norm, 40, 256) for _ in range(2))
    with driver.current(0), driver.recording() as calls, ThreadPoolExecutor(1) as thread:
        here.check()
        thread.submit(in_thread.check).result()
    launches = calls.named("cuLaunchKernel")
    assert {call["context"] for call in launches} == {1}
    assert len({call["thread"] for call in launches}) == 2


@pytest.mark.parametrize("name", ["adam", "lamb"])
@pytest.mark.extended
def test_optimizers_can_be_captured(second_gpu, name):
    step = opkiln.load_op("fused_optim")[name]
    options = dict(step=3, lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2)
    dtypes = dict.fromkeys("pgmv", "float32")
    operands = optim.Operands(second_gpu, dtypes, [5, 3000])
    capture(second_gpu, lambda: step(**operands.tensors, **options))()
    operands.expect(getattr(optim, name), **options)
