"""User kernels with torch's streams, threads, graphs and allocator."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import opkiln
import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def op():
    return opkiln.load_op(ROOT / "tests/client/ops/launcher")


def full(value, count=64, **options):
    return torch.full((count,), float(value), **{"device": "cuda", **options})


def report_gpu(op, x):
    out = np.zeros(4, np.int64)
    op.report_gpu(x, out)
    return out.tolist()


def test_kernels_and_templates(op):
    x, y, integers = torch.arange(1000.0, device="cuda"), full(1, 1000), full(0, dtype=torch.int32)
    version = y._version
    op.saxpy[8, 128](x, y, 1000, 3.0)
    op["fill<int, 7>"][2, 32](integers)
    assert torch.equal(y, 1 + 3 * x)
    assert y._version > version
    assert integers.tolist() == [7] * 64


def test_all_of_the_shared_memory(op):
    x = torch.arange(64.0, device="cuda")
    most = report_gpu(op, x)[3]
    op.reverse[1, 64, most](x, 64, most // 4)
    assert x.tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("named", [False, True])
def test_queues_behind_a_side_streams_work(op, named):
    x, y, stream = full(0), full(0), torch.cuda.Stream()
    op.saxpy[1, 64](x, y, 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert report_gpu(op, x)[1] == stream.cuda_stream
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        if not named:
            op.saxpy[1, 64](x, y, 64)
    if named:
        op.saxpy[1, 64, 0, stream](x, y, 64)
    stream.synchronize()
    assert y.tolist() == [2] * 64


def test_new_thread_on_every_gpu(op):
    for index in range(torch.cuda.device_count()):
        y = full(0, device=f"cuda:{index}")
        ThreadPoolExecutor().submit(op.add_twelve, y, 64).result()
        op.add_twelve(y, 64)
        assert y.tolist() == [24] * 64
        assert torch.cuda.current_device() == 0


def test_graph_capture_with_a_workspace(op):
    y, graph = full(0), torch.cuda.CUDAGraph()
    op.add_twelve(y, 64)
    with torch.cuda.graph(graph):
        op.add_twelve(y, 64)
        op.saxpy[1, 64](y, y, 64, 1.0)
    graph.replay()
    graph.replay()
    assert y.tolist() == [120] * 64


@pytest.mark.parametrize("index", [0, 1])
def test_a_first_launch_with_no_tensor_follows_the_current_stream_into_a_graph(index):
    if index >= torch.cuda.device_count():
        pytest.skip("this needs a second GPU")
    source = "struct Address { float* x; }; __global__ void add(Address it) { *it.x += 1; }"
    add = opkiln.load_op("address.cu", source=source).add[1, 1]
    with torch.cuda.device(index):
        x, graph, stream = full(0, 1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            add(ctypes.c_void_p(x.data_ptr()))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            x.fill_(5)
            add(ctypes.c_void_p(x.data_ptr()))
            graph.replay()
            graph.replay()
            assert x.item() == 8


def test_workspace_is_torchs_and_is_returned(op):
    y = full(0)
    before = torch.cuda.memory_stats()
    op.add_twelve(y, 64)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] == before["allocation.all.allocated"] + 1
    assert after["allocated_bytes.all.current"] == before["allocated_bytes.all.current"]


def test_a_dlpack_producer_on_another_stream(op):
    class Producer:
        def __dlpack_device__(self):
            return y.__dlpack_device__()

        def __dlpack__(self, **options):
            return y.__dlpack__(**options)

    y = full(0)
    op.add_twelve(Producer(), 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y.fill_(1)
        op.add_twelve(Producer(), 64)
    torch.cuda.synchronize()
    assert y.tolist() == [13] * 64


def test_pinned_memory_is_the_cpus(op):
    assert op.read_on_host(torch.ones(1).pin_memory()) == 1


def test_autograd_example(shared_node):
    output = shared_node.run(sys.executable, ROOT / "examples/cuda_autograd/main.py").stdout
    assert "agree with torch" in output
