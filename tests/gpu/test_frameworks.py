"""What only a GPU can show of the frameworks' interfaces. No framework need be installed.

The values of every function are checked by the GPU cases in tests/frameworks.
"""

import sys
import textwrap

import opkiln.torch
import pytest
import torch
from opkiln._frameworks import amp_c
from opkiln._frameworks.apex import normalization, optimizers


def make(name, **options):
    torch.manual_seed(0)
    params = [torch.randn(999, device="cuda", dtype=it) for it in (torch.float32, torch.float16)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = getattr(optimizers, name)(params, lr=0.01, **options)
    optimizer.step()
    return optimizer, params


def test_modules_by_their_own_names(shared_node, tmp_path):
    (tmp_path / "colossalai").mkdir()
    code = """
        import torch, amp_C, colossalai._C.fused_optim, fused_layer_norm_cuda
        from apex.multi_tensor_apply import multi_tensor_applier as apply
        from colossalai._C import layer_norm

        def check(actual, expected):
            torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)

        flag = torch.zeros(1, dtype=torch.int32, device="cuda")
        p, g = torch.randn(2, 70, 1000, device="cuda")
        wide = p.double()
        check(apply(amp_C.multi_tensor_l2norm, flag, [[p]], False)[0][0], wide.norm())
        expected, ones = torch.nn.functional.layer_norm(wide, (1000,)), torch.ones_like(p[0])
        check(fused_layer_norm_cuda.forward(p, (1000,), 1e-5)[0], expected)
        check(layer_norm.forward_affine(p, (1000,), ones, ones, 1e-5)[0], expected + 1)

        wide.grad = g.half().double() / 4
        torch.optim.AdamW([wide], 0.01, eps=0.1, weight_decay=0.1).step()
        lists = [[g.half()], [p], [torch.zeros_like(p)], [torch.zeros_like(p)]]
        adam = colossalai._C.fused_optim.multi_tensor_adam
        apply(adam, flag, lists, 0.01, 0.9, 0.999, 0.1, 1, 1, 1, 0.1, 4)
        check(p, wide)
    """
    command = sys.executable, "-c", textwrap.dedent(code)
    shared_node.run(sys.executable, "-m", "opkiln", "run", "--apex", "--", *command, cwd=tmp_path)


@pytest.mark.parametrize("name", optimizers.__all__)
def test_a_step_does_not_wait_for_the_gpu(name):
    optimizer, params = make(name)
    flag, before = torch.zeros(1, dtype=torch.int32, device="cuda"), params[0].clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        amp_c.multi_tensor_l2norm_mp(0, flag, [params], True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert params[0].isfinite().all() and not torch.equal(params[0], before)


def test_capturable_adam_replays_in_a_graph():
    (eager, expected), (captured, params) = (
        make("FusedAdam", capturable=True, master_weights=True) for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        eager.step()
        graph.replay()
    assert captured.param_groups[0]["step"].tolist() == [4]
    assert all(torch.equal(param, other) for param, other in zip(params, expected))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_whose_replays_would_be_wrong_is_refused():
    counting_on_the_host, starting = make("FusedAdam")[0], make("FusedAdam", capturable=True)[0]
    starting.state.clear()
    for optimizer, cause in [(counting_on_the_host, "bias correction"), (starting, "afresh")]:
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=cause):
            optimizer.step()


@pytest.mark.parametrize("name", normalization.__all__)
def test_autocast_gives_its_own_dtype(name):
    module, x = getattr(normalization, name)(64).cuda(), torch.randn(5, 64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = module(x)
    judge = torch.nn.functional.layer_norm if "Layer" in name else torch.nn.functional.rms_norm
    torch.testing.assert_close(y, judge(x.bfloat16().double(), (64,), eps=1e-5).bfloat16())
    y.sum().backward()
    assert module.weight.grad.dtype == torch.float32


def test_a_graph_takes_computed_indices_and_keeps_a_cpu_scalars_value():
    table, scale = torch.arange(4.0, device="cuda")[:, None], torch.tensor(2.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = torch.nn.functional.embedding(3 - torch.arange(4, device="cuda"), table) * scale
    scale.fill_(7)
    graph.replay()
    assert rows.flatten().tolist() == [6, 4, 2, 0]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_learning_rate_that_replays_would_not_follow_is_refused():
    param = torch.ones(8, device="cuda")
    param.grad = torch.ones_like(param)
    optimizer = opkiln.torch.AdamW([param], lr=torch.tensor(0.1), capturable=True)
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="GPU tensor"):
        optimizer.step()
