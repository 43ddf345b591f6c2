"""What only a GPU can show: graphs, streams, synchronisation and very large tensors."""

import contextlib

import opkiln
import opkiln.torch
import pytest
import torch
from support.devices import require_hardware

pytestmark = pytest.mark.unsanitized

CAPTURABLE = [
    ("AdamW", dict(capturable=True, amsgrad=True)),
    ("Adam", dict(capturable=True, master_weights=True)),
    ("LAMB", dict(capturable=True)),
    ("Adagrad", dict(fused=True, lr_decay=0.1)),
    ("SGD", dict(momentum=0.9)),
    ("Lion", {}),
    ("AdamW", dict(capturable=True, max_grad_norm=1.0)),
    ("SGD", dict(fused=True, master_weights=True, stochastic_rounding=True, max_grad_norm=1.0)),
]
each_optimizer = pytest.mark.parametrize(("name", "options"), CAPTURABLE, ids=str)


def make(name, options):
    torch.manual_seed(0)
    # torch's GradScaler has no CUDA kernel for bfloat16.
    dtypes = [torch.float32, torch.float16] * 25
    params = [torch.randn(997 * n, device="cuda", dtype=dtype) for n, dtype in enumerate(dtypes)]
    for param in params:
        param.grad = torch.rand_like(param) + 0.5
    lr = torch.tensor(0.01, device="cuda")
    optimizer = getattr(opkiln.torch, name)(params, lr=lr, **options)
    optimizer.step()
    return optimizer, params, lr


def assert_equal(params, others):
    assert all(torch.equal(param, other) for param, other in zip(params, others))


@contextlib.contextmanager
def synchronisation_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_optimizer
def test_replays_of_a_graph_equal_eager_steps(name, options):
    captured, params, lr = make(name, options)
    eager, expected, eager_lr = make(name, options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for rate in (0.02, 0.005, 0.03):
        lr.fill_(rate)
        eager_lr.fill_(rate)
        graph.replay()
        eager.step()
    assert_equal(params, expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_counters_on_the_host_is_refused():
    optimizer, _, _ = make("AdamW", {})
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturable"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_the_first_step_is_refused():
    param = torch.ones(8, device="cuda")
    param.grad = torch.ones_like(param)
    adam = opkiln.torch.Adam([param], capturable=True)
    for optimizer in (adam, opkiln.torch.SGD([param], momentum=0.9)):
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="afresh"):
            optimizer.step()
        assert not optimizer.state[param]


@each_optimizer
def test_a_scaled_step_queues_behind_its_stream_without_waiting(name, options):
    ours, params, _ = make(name, {**options, "fused": True})
    plain, expected, _ = make(name, options)
    plain.step()
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    scaler.scale(torch.ones((), device="cuda"))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), synchronisation_forbidden():
        torch.cuda._sleep(100_000_000)
        for param in params:
            param.grad *= 4
        scaler.step(ours)
    stream.synchronize()
    assert_equal(params, expected)


def test_a_planned_step_that_clips_and_rounds_at_random_never_waits():
    params = [torch.ones(size, device="cuda", dtype=torch.bfloat16) for size in (1 << 20, 3)]
    optimizer = opkiln.torch.SGD(params, lr=0.125, max_grad_norm=1.0, stochastic_rounding=True)
    with synchronisation_forbidden():
        for _ in range(8):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(1024, rel=1e-5)
    assert params[0].double().mean().item() == pytest.approx(1 - 2**-10, abs=2e-5)


def test_one_group_may_hold_cpu_and_gpu_parameters():
    params = [torch.ones(5), torch.ones(5, device="cuda")]
    for param in params:
        param.grad = torch.ones_like(param)
    opkiln.torch.LAMB(params, lr=0.25).step()
    torch.testing.assert_close(torch.stack([p.cpu() for p in params]), torch.full((2, 5), 0.75))


@pytest.mark.parametrize("offset", [0, 1])
def test_more_than_two_billion_elements(offset):
    require_hardware("the simulator would take many minutes and 20 GiB")
    size = 2**31 + 8
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("the GPU has less than 20 GiB free")
    op = opkiln.load_op("fused_optim")
    p, g, m, v = torch.zeros(4, size + 8, device="cuda", dtype=torch.bfloat16)[:, offset:][:, :size]
    g[-9:] = 1
    op.adam(p, g, m, v, step=1, lr=0.5)
    assert p[-10:].tolist() == [0] + [-0.5] * 9
    total = torch.empty(1, device="cuda")
    op.l2norm(p, total)
    assert total.item() == 1.5
    del p, g, m, v
    torch.cuda.empty_cache()
