"""The simulator checks torch's tensors and operators as it does a kernel's."""

import sys
from pathlib import Path

import opkiln
import pytest
from support.devices import require_torch_gpu
from support.driver import SIMULATE, read_calls

LAUNCHER = Path(__file__).parents[1] / "client/ops/launcher"

pytestmark = pytest.mark.usefixtures("driver")


def with_torch(test):
    return pytest.mark.gpu(pytest.mark.extended(test))


@pytest.fixture
def torch():
    require_torch_gpu()
    return pytest.importorskip("torch")


@pytest.fixture
def saxpy():
    return opkiln.load_op(LAUNCHER).saxpy


def test_a_training_step_in_a_graph(shared_node):
    code = """if True:
        import opkiln.torch, torch
        x, dy = torch.randn(2, 3, 64, device="cuda")
        graph, x = torch.cuda.CUDAGraph(), x.requires_grad_()
        with torch.cuda.graph(graph):
            (dx,) = torch.autograd.grad(opkiln.torch.layer_norm(2 * x, 64), x, dy)
        graph.replay()
        exact = x.cpu().double()
        (expected,) = torch.autograd.grad(torch.layer_norm(2 * exact, [64]), exact, dy.cpu())
        torch.testing.assert_close(dx.cpu(), expected.float())
    """
    shared_node.run(SIMULATE, sys.executable, "-c", code)


@pytest.mark.extended
def test_torchs_own_launches_can_be_dropped(node):
    code = "import torch; torch.empty(8, device='cuda').sigmoid_()"
    log = node.folder / "log"
    node.run(SIMULATE, sys.executable, "-c", code, SIMULATOR_LAUNCHES="drop", SIMULATOR_LOG=log)
    (launch,) = read_calls(log).launches()
    assert "sigmoid" in launch["kernel"] and launch["dropped"]


@with_torch
@pytest.mark.parametrize("size", [100, 128])
def test_each_tensor_of_the_caching_allocator_has_its_own_bounds(torch, saxpy, size):
    x, y, _ = (torch.ones(count, device="cuda") for count in (256, size, 256))
    saxpy[1, 256](x, y, size)
    with pytest.raises(opkiln.Error, match=f"offset {4 * size} from {4 * size} bytes"):
        saxpy[1, 256](x, y, size + 1)


@with_torch
def test_an_empty_tensor_is_uninitialised(torch, saxpy):
    torch.ones(4, device="cuda")
    with pytest.raises(opkiln.Error, match=r"uninitialised global memory.*kernels\.cu:5"):
        saxpy[1, 4](torch.empty(4, device="cuda"), torch.ones(4, device="cuda"), 4)


@with_torch
def test_torchs_operators_keep_to_their_streams(torch, saxpy):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(opkiln.Error, match=r"race between streams.*saxpy.*fill_"):
            saxpy[1, 4](x, x, 4)
        side.wait_stream(torch.cuda.default_stream())
        saxpy[1, 4](x, x, 4)
    with pytest.raises(RuntimeError, match=r"race between streams.*sum.*saxpy"):
        x.sum()
    torch.cuda.synchronize()


@with_torch
def test_a_tensor_that_is_freed_under_another_streams_work(torch, saxpy):
    side, y = torch.cuda.Stream(), torch.zeros(4, device="cuda")
    x = torch.ones(3 << 18, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    saxpy[1, 4, 0, side](x, y, 4)
    address = x.data_ptr()
    del x
    x = torch.empty(3 << 18, device="cuda")
    assert x.data_ptr() == address
    with pytest.raises(RuntimeError, match="race between streams"):
        x.fill_(2)
    torch.cuda.synchronize()


@with_torch
def test_an_operator_that_waits_for_the_gpu_is_noticed(torch):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for waits in (x.nonzero, x.cpu, x[0].item, lambda: x[x > 0]):
            with pytest.raises(RuntimeError, match="synchronizing"):
                waits()
    finally:
        torch.cuda.set_sync_debug_mode("default")
