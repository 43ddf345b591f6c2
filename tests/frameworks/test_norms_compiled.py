"""The norms under torch.compile and in exported programs."""

import io

import opkiln.torch
import pytest
import torch
from opkiln._frameworks.apex import normalization as apex
from support import norm_situations
from support.norm_situations import SITUATIONS, make_pair, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
LAYER_NORM = opkiln.torch.LayerNorm, torch.nn.LayerNorm
RMS_NORM = opkiln.torch.RMSNorm, torch.nn.RMSNorm
APEX_NORMS = [(apex.FusedLayerNorm, torch.nn.LayerNorm), (apex.FusedRMSNorm, torch.nn.RMSNorm)]


def over(*pairs):
    return pytest.mark.parametrize("classes", pairs, ids=lambda pair: pair[0].__name__)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@over(LAYER_NORM, pytest.param(RMS_NORM, marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "name",
    ["forward_derivative", "jvp", "hessian", "vmap", "vmap_over_weights", "vmap_of_grad", "jagged"],
)
def test_a_transform_within_the_graph(name, classes):
    ours, theirs, x = make_pair(*classes)
    # Building a jagged tensor is not for the compiler.
    compiled = torch.compile(SITUATIONS[name], backend="aot_eager", fullgraph=name != "jagged")
    assert_same(compiled(ours, x), SITUATIONS[name](theirs, x))


# torch's own norms fail in the other situations, once they are compiled.
AROUND_A_GRAPH = {
    "aot_eager": """
        dispatch_mode function_mode default_device subclass_as_input subclass_as_weight
        wrapper_as_input wrapper_as_weight jagged lazy_views lazy_gradient vmap_of_grad
        gradients_enabled_in_inference_mode selective_checkpoint
    """,
    "eager": """
        forward_derivative jvp second_derivative second_derivative_of_a_shared_and_hooked_weight
        vmap_of_the_backward_pass tangent_of_the_backward_pass wrapper_as_gradient
    """,
}


@over(LAYER_NORM, pytest.param(RMS_NORM, marks=pytest.mark.slow))
@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend, names in AROUND_A_GRAPH.items() for name in names.split()],
)
def test_a_graph_compiled_for_plain_calls_is_not_misused(backend, name, classes):
    ours, theirs, x = make_pair(*classes)
    ours.compile(backend=backend)
    assert_same(trained(ours, x), trained(theirs, x))
    assert_same(SITUATIONS[name](ours, x.clone()), SITUATIONS[name](theirs, x.clone()))


def test_a_tangent_that_a_compiled_backward_pass_would_lose_is_refused():
    ours, _, x = make_pair(*LAYER_NORM)
    ours.compile(backend="aot_eager")
    with pytest.raises(RuntimeError, match="inside dual_level"):
        norm_situations.tangent_of_the_backward_pass(ours, x)


def targets_in(graph):
    return {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}


@over(LAYER_NORM, RMS_NORM, *APEX_NORMS)
def test_plain_tensors_keep_the_kernels_in_both_passes(classes):
    from torch._dynamo.backends.common import aot_autograd

    seen = set()

    def note(graph, _):
        seen.update(targets_in(graph))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    ours, theirs, x = make_pair(*classes)
    compiled = torch.compile(ours, backend=aot_autograd(fw_compiler=note), fullgraph=True)
    with torch.device("cpu"):
        assert_same(trained(ours, x, compiled), trained(theirs, x))
    assert {name for name in seen if "norm" in name} == {
        "opkiln.norm.default",
        "opkiln.norm_gradients.default",
    }


def test_apexs_autograd_functions_compile_to_one_graph():
    def call(x):
        function = apex.fused_layer_norm.FusedLayerNormAffineFunction
        return function.apply(x, norm.weight, norm.bias, (8,), norm.eps, True)

    _, norm, x = make_pair(*LAYER_NORM)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_same(trained(norm, x, compiled), trained(norm, x))


@pytest.mark.slow
@over(LAYER_NORM, RMS_NORM)
def test_inductor_with_changing_shapes_and_compiled_autograd(classes):
    ours, theirs, x = make_pair(*classes)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for rows in (x, x[:, 1:], x.repeat(2, 2, 1)):
        assert_same(trained(ours, rows, compiled), trained(theirs, rows))
    for call in (ours, compiled):
        loss = norm_situations.loss_of(call(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
    assert_same(ours.weight.grad, 2 * trained(theirs, x)[2])


@over(LAYER_NORM, RMS_NORM, *APEX_NORMS)
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_the_one_that_torchs_norm_gives(classes, strict):
    ours, theirs, x = make_pair(*classes)
    sizes = [{0: torch.export.Dim("batch")}]
    mine, plain = (
        torch.export.export(module, (x,), dynamic_shapes=sizes, strict=strict)
        for module in (ours, theirs)
    )
    assert targets_in(mine) == targets_in(plain)
    file = io.BytesIO()
    torch.export.save(mine, file)
    x = x.repeat(3, 1, 1)
    assert_same(torch.export.load(file).module()(x), theirs(x))


def test_onnx_gets_its_own_operators_and_computes_the_same():
    from onnx.reference import ReferenceEvaluator

    *layer_norms, x = make_pair(*LAYER_NORM)
    *rms_norms, _ = make_pair(*APEX_NORMS[1])
    ours, theirs = (torch.nn.Sequential(*pair).eval() for pair in zip(layer_norms, rms_norms))
    expected, x = theirs(x).detach().float(), x.float()
    model = torch.onnx.export(ours.float(), (x,), input_names=["x"], verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    assert "LayerNormalization" in [node.op_type for node in model.graph.node]
    (y,) = ReferenceEvaluator(model).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_on_two_ranks_eager_and_compiled(user, backend):
    user.succeeds("norms_on_a_mesh.py", backend)
