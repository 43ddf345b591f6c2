"""When a norm's kernel runs, and that the result is torch's whether or not it does."""

import opkiln.torch
import pytest
import torch
from opkiln._frameworks.apex import normalization as apex
from support import norm_situations
from support.norm_situations import SITUATIONS, make_pair, trained
from torch._subclasses import FakeTensor, FakeTensorMode

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
]

LAYER_NORMS = [
    (opkiln.torch.LayerNorm, torch.nn.LayerNorm),
    (apex.FusedLayerNorm, torch.nn.LayerNorm),
]
RMS_NORMS = [(opkiln.torch.RMSNorm, torch.nn.RMSNorm), (apex.FusedRMSNorm, torch.nn.RMSNorm)]


def over(pairs):
    return pytest.mark.parametrize("classes", pairs, ids=lambda pair: pair[0].__name__)


def assert_as_torch(use, classes, place, **options):
    ours, theirs, x = make_pair(*classes, place, **options)
    expected = use(theirs, x.clone())
    torch.testing.assert_close(use(ours, x.clone()), expected, rtol=1e-10, atol=1e-10)


@over(LAYER_NORMS + RMS_NORMS)
@pytest.mark.parametrize("name", SITUATIONS)
def test_the_result_is_torchs(name, classes, place):
    assert_as_torch(SITUATIONS[name], classes, place)


@over(LAYER_NORMS)
@pytest.mark.parametrize("name", ["strided_nested", "per_sample_gradients"])
def test_what_torch_has_only_for_layer_norm(name, classes, place):
    assert_as_torch(getattr(norm_situations, name), classes, place)


@over(LAYER_NORMS[:1] + RMS_NORMS[:1])
def test_memory_efficient_in_all_but_second_derivatives(classes, place):
    for name, use in SITUATIONS.items():
        if "second_derivative" not in name and name != "one_tensor_as_input_and_weight":
            assert_as_torch(use, classes, place, memory_efficient=True)


@over(LAYER_NORMS[:1] + RMS_NORMS[:1])
def test_with_no_gradient_wanted(classes, place):
    def under(mode):
        return lambda norm, x: norm_situations.mode_around(mode, norm)(x)

    names = "subclass_as_weight wrapper_as_weight jagged lazy_views forward_derivative vmap jvp"
    uses = [
        SITUATIONS[name] for name in [*names.split(), "functionalize", "traced_before_dispatch"]
    ]
    uses += [under(norm_situations.RefusingEmpty), under(norm_situations.Doubling)]
    for use in uses:
        assert_as_torch(torch.no_grad()(use), classes, place)


def names_of_operators(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return {event.name for event in profile.events()}


@over(LAYER_NORMS + RMS_NORMS)
def test_ordinary_calls_take_the_kernels(classes, place):
    ours, theirs, x = make_pair(*classes, place)

    def arithmetic_in(norm):
        def use():
            trained(norm, x)
            trained(norm, x, norm_situations.checkpointed(norm))
            with torch.device(place):
                trained(norm, x.transpose(0, 1))
            with torch.inference_mode():
                norm(x), norm(x.transpose(0, 1))

        return names_of_operators(use) & {"aten::layer_norm", "aten::rms_norm", "aten::rsqrt"}

    assert arithmetic_in(theirs) and not arithmetic_in(ours)


@pytest.mark.parametrize("shape", [8, [8], (3, 8), torch.Size([2, 3, 8])], ids=str)
def test_each_way_to_spell_a_shape(shape, place):
    x = torch.randn(2, 3, 8, device=place)
    sizes = [shape] if isinstance(shape, int) else shape
    for name in ("layer_norm", "rms_norm"):
        expected = getattr(torch.nn.functional, name)(x.double(), sizes, eps=0.1)
        torch.testing.assert_close(getattr(opkiln.torch, name)(x, shape, eps=0.1), expected.float())


@over(LAYER_NORMS[:1] + RMS_NORMS[:1])
def test_a_mix_of_dtypes_without_the_kernels(classes, place):
    ours, theirs, x = make_pair(*classes, place)
    for dtype, weight_dtype in [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]:
        theirs.load_state_dict(ours.to(weight_dtype).state_dict())
        with norm_situations.Watching():
            y = ours(x.to(dtype))
        torch.testing.assert_close(y, theirs(x.to(dtype).double()).to(dtype))


def test_symbolic_tracing_leaves_torchs_functions():
    def both(x, weight):
        return opkiln.torch.rms_norm(opkiln.torch.layer_norm(x, x.shape[-1:], weight), 8)

    graph = torch.fx.symbolic_trace(both)
    calls = [node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"]
    assert calls == ["getattr", "getitem", "layer_norm", "rms_norm"]
    assert "opkiln" not in graph.code
    # So small that float32's eps, in place of float64's, would show.
    x, weight = torch.randn(3, 8).double(), torch.full([8], 1e-4).double()
    torch.testing.assert_close(graph(x, weight), both(x, weight))


@over(LAYER_NORMS + RMS_NORMS)
def test_tensors_without_values(classes):
    norm, x = classes[0](8), torch.ones(3, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert [type(it) for it in trained(norm, torch.ones(3, 8))[:2]] == [FakeTensor] * 2
        with torch.no_grad():
            assert isinstance(norm(x), FakeTensor)
    assert {it.device.type for it in trained(norm.to("meta"), x.to("meta"))} == {"meta"}
