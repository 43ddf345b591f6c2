"""Kernel launches, on the simulator."""

import inspect
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import opkiln
import pytest
from support.devices import SimulatedGpu
from support.driver import environment, read_calls

LAUNCHER = Path(__file__).parent / "ops" / "launcher"


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op(LAUNCHER)


@pytest.fixture
def gpu(driver):
    return SimulatedGpu(driver)


def report_gpu(op, x):
    out = np.zeros(4, np.int64)
    op.report_gpu(x, out)
    return dict(zip(("index", "stream", "capability", "shared_bytes"), out.tolist()))


def test_kernel_with_keywords_and_defaults(op, gpu):
    x, y = gpu.tensor(np.arange(100)), gpu.zeros(100)
    op.saxpy[4, 32](x, y, 100)
    op.saxpy[4, 32](x, y, a=0.5, n=99)
    assert gpu.read(y).tolist() == [*(2.5 * np.arange(99)), 198]
    assert list(inspect.signature(op.saxpy).parameters) == ["x", "y", "n", "a"]
    assert "op.saxpy[grid, block" in op.saxpy.__doc__
    assert 'op["fill<...>"][grid, block' in op.fill.__doc__


def test_templates_and_namespaces(op, gpu):
    floats, integers = gpu.empty(8), gpu.empty(8, "int32")
    op["fill<float, 4>"][2, 4](floats)
    op["fill<int,-7>"][1, 8](x=integers)
    op["inner::negate"][1, 2](floats)
    assert gpu.read(floats).tolist() == [-4] * 2 + [4] * 6
    assert gpu.read(integers).tolist() == [-7] * 8


def test_shapes(op, gpu):
    out = gpu.zeros(6, "int32")
    op.report_shape[(3, 0), 1](out)
    assert not gpu.read(out).any()
    op.report_shape[(2, np.int64(3)), [4, 1, 2]](out)
    assert gpu.read(out).tolist() == [2, 3, 1, 4, 1, 2]


def test_all_of_the_shared_memory(op, gpu):
    x = gpu.tensor(np.arange(8))
    most = report_gpu(op, x)["shared_bytes"]
    assert most > 48 * 1024
    op.reverse[1, 8, most](x, 8, most // 4)
    assert gpu.read(x).tolist() == list(range(7, -1, -1))
    with pytest.raises(ValueError, match=f"more than the {most}"):
        op.reverse[1, 8, most + 4](x, 8, 8)


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda op, x: op.saxpy(x, x, 4), TypeError, "saxpy[grid, block](...)"),
        (lambda op, x: op.saxpy[1](x, x, 4), TypeError, "kernel[grid, block]"),
        (lambda op, x: op.saxpy[1.5, 4](x, x, 4), TypeError, "grid takes integers, not float"),
        (lambda op, x: op.saxpy[-1, 4](x, x, 4), ValueError, "grid cannot be -1"),
        (lambda op, x: op.saxpy[2**32 + 1, 4](x, x, 4), ValueError, "grid cannot be"),
        (lambda op, x: op.saxpy[(1, 65536), 4](x, x, 4), ValueError, "grid (1, 65536, 1)"),
        (lambda op, x: op.saxpy[(1, 1, 1, 1), 4](x, x, 4), ValueError, "1 to 3 dimensions"),
        (lambda op, x: op.saxpy[1, (32, 33)](x, x, 4), ValueError, "1 to 1024 threads"),
        (lambda op, x: op.saxpy[1, 0](x, x, 4), ValueError, "1 to 1024 threads"),
        (lambda op, x: op.saxpy[1, 4, 0, "s"](x, x, 4), TypeError, "stream must be"),
        (lambda op, x: op.saxpy[1, 4](np.ones(4, "f4"), x, 4), ValueError, "'x' is on the CPU"),
        (lambda op, x: op.fill[1, 4](x), TypeError, "fill is a template"),
        (lambda op, x: op["fill<float, 4>"][1, 4](np.ones(4)), ValueError, "1 is on the CPU"),
        (lambda op, x: op["fill<int,-7>"][1, 4](x), TypeError, "'x' must have dtype int32"),
        (lambda op, x: op["fill<flaot, 4>"][1, 4](x), opkiln.Error, "flaot"),
        (lambda op, x: op.apply[1, 4](x, 1), TypeError, "'affine' must be a ctypes structure"),
        (lambda op, x: op.read_on_host(x), ValueError, "'x' is on cuda:0, but the function runs"),
        (lambda op, x: op.launch_wrongly(x, 0), opkiln.Error, "8 bytes for argument 3 (long n)"),
        (lambda op, x: op.launch_wrongly(x, 1), opkiln.Error, "takes 4 arguments"),
        (lambda op, x: op.launch_wrongly(x, 2), opkiln.Error, "no kernel named 'absent'"),
    ],
)
def test_a_wrong_launch_changes_nothing(op, gpu, launch, error, message):
    x = gpu.tensor(np.ones(4))
    with pytest.raises(error, match=re.escape(message)):
        launch(op, x)
    assert gpu.read(x).tolist() == [1] * 4


def test_host_functions_pass_structs(op, gpu):
    x = gpu.tensor([1, 2])
    op.apply_affine(x, 2, 3, 0.5)
    assert gpu.read(x).tolist() == [3.5, 6.5]


def test_a_warm_call_neither_loads_nor_waits(op, gpu):
    y = gpu.zeros(8)
    op.add_twelve(y, 8)
    with gpu.driver.recording() as calls:
        opkiln.load_op(LAUNCHER).add_twelve(y, 8)
    work = [call["name"] for call in calls if not call["name"].startswith("cuCtx")]
    assert work == ["cuMemAllocAsync", "cuLaunchKernel", "cuLaunchKernel", "cuMemFreeAsync"]
    assert "cuCtxSynchronize" not in calls.names()
    assert gpu.read(y).tolist() == [24] * 8


def test_runs_on_the_tensors_gpu_and_restores_the_threads(op, gpu):
    driver, second = gpu.driver, SimulatedGpu(gpu.driver, 1)
    y = second.zeros(8)
    with driver.current(0), driver.recording() as calls:
        before = driver.get("cuCtxGetCurrent")
        op.add_twelve(y, 8)
        ThreadPoolExecutor().submit(op.saxpy[1, 8], y, y, 8).result()
        assert driver.get("cuCtxGetCurrent") == before
    assert [call["context"] for call in calls.named("cuLaunchKernel")] == [1, 1, 1]
    assert second.read(y).tolist() == [36] * 8
    assert [report_gpu(op, y)[key] for key in ("index", "capability")] == [1, 86]
    with pytest.raises(ValueError, match="'y' is on cuda:1, but argument 'x' is on cuda:0"):
        op.saxpy[1, 8](gpu.zeros(8), y, 8)


def test_streams_reach_the_driver_and_the_producer(op, gpu):
    x, stream, told = gpu.zeros(4), gpu.driver.stream(), []
    producer = SimpleNamespace(
        __dlpack_device__=x.__dlpack_device__,
        __dlpack__=lambda stream, **_: (told.append(stream), x.__dlpack__())[1],
    )
    spellings = [
        stream,
        SimpleNamespace(cuda_stream=stream),
        SimpleNamespace(ptr=stream),
        SimpleNamespace(native_handle=stream),
        SimpleNamespace(__cuda_stream__=lambda: (0, stream)),
    ]
    with gpu.driver.recording() as calls:
        for spelling in [*spellings, None]:
            op.saxpy[1, 4, 0, spelling](producer, x, 4)
    assert [call["stream"] for call in calls.named("cuLaunchKernel")] == [stream] * 5 + [0]
    assert told == [stream] * 5 + [1]


def test_graph_capture(op, gpu):
    x, y, stream = gpu.tensor(np.ones(4)), gpu.zeros(4), gpu.driver.stream()
    op.saxpy[1, 4](x, y, 4)
    with gpu.driver.current(0):
        with gpu.driver.capturing(stream) as replay:
            op.saxpy[1, 4, 0, stream](x, y, 4)
        replay()
        replay()
    assert gpu.read(y).tolist() == [6] * 4


@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuMemAllocAsync", "cuCtxPushCurrent_v2"])
def test_driver_failures_are_reported(op, gpu, function):
    y = gpu.zeros(8)
    failure = pytest.raises(opkiln.Error, match=f"{function} failed with CUDA_ERROR_OUT_OF_MEMORY")
    with gpu.driver.failing(**{function: "OUT_OF_MEMORY"}), failure:
        op.add_twelve(y, 8)
    assert gpu.driver.get("cuCtxGetCurrent") == 0
    op.add_twelve(y, 8)
    assert gpu.read(y).tolist() == [12] * 8


def test_a_handle_builds_variants_from_the_sources_it_was_loaded_from(gpu, tmp_path):
    folder = shutil.copytree(LAUNCHER, tmp_path / "launcher")
    old, x = opkiln.load_op(folder), gpu.empty(2)
    (folder / "kernels.cu").write_text("#error edited")
    old["fill<float, 9>"][1, 2](x)
    assert gpu.read(x).tolist() == [9, 9]


def test_cpu_work_leaves_cuda_alone(shared_node, tmp_path):
    code = f"""
        import numpy, opkiln
        assert opkiln.load_op({str(LAUNCHER)!r}).read_on_host(numpy.ones(1, "f4")) == 1
        assert "libcuda" not in open("/proc/self/maps").read()
    """
    shared_node.python(code, **environment(log=tmp_path / "log"))
    assert not read_calls(tmp_path / "log")


def test_workspace_on_a_driver_without_stream_ordered_memory(shared_node, tmp_path):
    source = """
        #include <opkiln/op.h>
        extern "C" long distance(const opkiln::Context& context, const opkiln::Tensor&) {
          char* first = static_cast<char*>(context.workspace(1000));
          return __builtin_labs(static_cast<char*>(context.workspace(1000)) - first);
        }
    """
    (tmp_path / "workspace.cpp").write_text(source)
    code = f"""
        import opkiln
        from support.devices import SimulatedGpu
        from support.driver import open_driver
        op, gpu = opkiln.load_op({str(tmp_path / "workspace.cpp")!r}), SimulatedGpu(open_driver())
        x = gpu.zeros(1)
        assert op.distance(x) >= 1000
        with gpu.driver.recording() as calls:
            assert op.distance(x) >= 1000
        assert all(name.startswith("cuCtx") for name in calls.names()), calls
    """
    shared_node.python(code, **environment("7.5", "11.0"))


@pytest.mark.parametrize(
    "options",
    [
        {"cooperative": True},
        {"cluster": (2, 2)},
        {"cluster": 16},
        {"cluster": 2, "cooperative": True},
    ],
)
def test_cooperative_and_cluster_launches(op, gpu, options):
    out = gpu.zeros(6, "int32")
    with gpu.driver.recording() as calls:
        op.report_shape.options(**options)[(16, 2), 4](out)
    (launch,) = [call for call in calls if "kernel" in call]
    assert launch["cooperative"] == ("cooperative" in options)
    assert (
        launch["cluster"]
        == {None: None, (2, 2): [2, 2, 1], 16: [16, 1, 1], 2: [2, 1, 1]}[options.get("cluster")]
    )
    assert gpu.read(out).tolist() == [16, 2, 1, 4, 1, 1]


def test_options_that_the_gpu_cannot_meet_are_named(op, gpu):
    x, older = gpu.zeros(4), SimulatedGpu(gpu.driver, 1).zeros(4)
    with pytest.raises(ValueError, match="holds 8 such blocks, not 9"):
        op.saxpy.options(cooperative=True)[9, 1024](x, x, 4)
    with pytest.raises(ValueError, match="not made of whole clusters"):
        op.saxpy.options(cluster=2)[3, 4](x, x, 4)
    with pytest.raises(ValueError, match=r"compute capability 9\.0"):
        op.saxpy.options(cluster=2)[2, 4](older, older, 4)
    with pytest.raises(TypeError, match="add_twelve is not a kernel"):
        op.add_twelve.options(cooperative=True)


def test_host_code_launches_with_options(op, gpu):
    x = gpu.tensor([1, 2])
    with gpu.driver.recording() as calls:
        op.negate_in_clusters(x)
    (launch,) = calls.named("cuLaunchKernelEx")
    assert (launch["cooperative"], launch["cluster"]) == (True, [3, 1, 1])
    assert gpu.read(x).tolist() == [-1, -2]
