"""What only a GPU can show about the norms."""

import opkiln.torch
import pytest
import torch
import torch.nn.functional as F
from support.devices import require_hardware

PAIRS = [
    pytest.param(opkiln.torch.layer_norm, F.layer_norm, id="layer_norm"),
    pytest.param(opkiln.torch.rms_norm, F.rms_norm, id="rms_norm"),
]
pytestmark = [pytest.mark.parametrize(("ours", "theirs"), PAIRS), pytest.mark.unsanitized]


def gradients(norm, x, weight, dy, **options):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight.shape, weight, eps=1e-5, **options)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def problem(rows, width):
    x, dy = torch.randn(2, rows, width, device="cuda")
    return x, torch.rand(width, device="cuda") + 0.5, dy


def test_more_than_two_billion_elements(ours, theirs):
    require_hardware("the simulator would take many minutes and 20 GiB")
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("this needs a GPU with 20 GiB free")
    # The first width fits in registers and the second streams.
    for width in (1024, 40_001):
        x = torch.randn(2**31 // width + 8, width, device="cuda", dtype=torch.bfloat16)
        weight = torch.rand(width, device="cuda") + 0.5
        dy = torch.zeros_like(x)
        dy[-4:].normal_()
        y, dx, dweight = gradients(ours, x, weight, dy)
        expected = gradients(theirs, x[-4:].double(), weight.double(), dy[-4:].double())
        for actual, exact in zip((y[-4:], dx[-4:], dweight), expected):
            torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=1e-5)
        del x, y, dx, dy
        torch.cuda.empty_cache()


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_a_captured_graph_follows_its_inputs(ours, theirs, memory_efficient):
    tensors = problem(300, 768)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(ours, *tensors, memory_efficient=memory_efficient)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = gradients(ours, *tensors, memory_efficient=memory_efficient)
    for tensor, fresh in zip(tensors, problem(300, 768)):
        tensor.copy_(fresh)
    graph.replay()
    torch.testing.assert_close(results, gradients(theirs, *tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_a_busy_side_stream_is_followed_and_not_drained(ours, theirs, memory_efficient):
    x, weight, _ = problem(300, 768)
    weight.requires_grad_()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for cycles in (1, 10**9):
            torch.cuda._sleep(cycles)
            y = ours(x.mul_(2).add_(1), (768,), weight, eps=1e-5, memory_efficient=memory_efficient)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(y, theirs(x, (768,), weight, eps=1e-5))


def test_an_input_that_is_needed_after_all_must_be_intact(ours, theirs):
    x, weight, _ = problem(4, 64)
    y = ours(x, (64,), weight.zero_().requires_grad_(), memory_efficient=True)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()
