"""When a norm's kernel runs, and that the result is torch's whether or not it does."""

import copy
import weakref

import opkiln.torch
import pytest
import torch
from opkiln._frameworks.apex import normalization as apex
from opkiln.torch._norms import autocast
from support import norm_situations
from support.devices import require_hardware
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
    """torch runs on the CPU, since its CUDA RMSNorm lacks some forward derivatives."""
    ours, theirs, x = make_pair(*classes, **options)
    expected, actual = use(theirs, x.clone()), use(ours.to(place), x.to(place, copy=True))
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10, check_device=False)


@over(LAYER_NORMS + RMS_NORMS)
@pytest.mark.parametrize("name", SITUATIONS)
def test_the_result_is_torchs(name, classes, place):
    assert_as_torch(SITUATIONS[name], classes, place)


@over(LAYER_NORMS)
@pytest.mark.parametrize("name", ["strided_nested", "per_sample_gradients"])
def test_what_torch_has_only_for_layer_norm(name, classes, place):
    if name == "strided_nested" and place == "cuda":
        require_hardware("torch's kernel for nested tensors is machine code")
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


def test_a_call_is_not_taken_for_a_similar_one(place):
    """Each differs from the one before it in one thing, and all are made twice."""
    x, (w, b) = torch.randn(8, 8, device=place), torch.randn(2, 8, device=place)
    shape, eps = [8], torch.tensor(0.5)
    calls = [(x, w, w, 0.1), (x, w, b, 0.1), (x, w, b, 1), (x.t(), w, b, 1), (x[:3], w, b, 1)]
    calls += [(x[:3].double(), w, b, 1), (x, None, b, 1), (x, b, None, 1), (x, w, b, eps)]
    for input, *parameters, each_eps in calls * 2:
        wide = (it if it is None else it.double() for it in (input, *parameters))
        expected = torch.nn.functional.layer_norm(next(wide), shape, *wide, float(each_eps))
        y = opkiln.torch.layer_norm(input, shape, *parameters, each_eps)
        torch.testing.assert_close(y, expected.to(input.dtype))
        eps += 1
    shape[0] = 7
    with pytest.raises(ValueError, match="normalized_shape"):
        opkiln.torch.layer_norm(x, shape, w, b, 1)


def test_repeated_calls_give_ordinary_tensors_and_keep_none(place):
    for rows in [*range(1100), 3, 3] if place == "cpu" else [3, 3]:
        x = torch.ones(rows, 1, 4, device=place)
        y = opkiln.torch.rms_norm(x, 4, eps=0.0)
        assert y.stride() == (4, 4, 1) and y.device == x.device and torch.equal(x, y)
    y.untyped_storage().resize_(0)
    with torch.inference_mode():
        assert opkiln.torch.rms_norm(x, 4, eps=0.0).is_inference()
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [it() for it in references] == [None, None]


class UnwidenedRMSNorm(torch.nn.Module):
    def __init__(self, width, **placement):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width, **placement))

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm, UnwidenedRMSNorm])
def test_autocast_gives_torchs_dtype(kind, place):
    for of_input, of_weight in [(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]:
        theirs = kind(8, device=place, dtype=of_weight)
        ours = opkiln.torch.swap_norms(copy.deepcopy(theirs))
        x = torch.randn(3, 8, device=place).to(of_input)
        with torch.autocast(x.device.type, torch.bfloat16):
            with norm_situations.Watching():
                watched = ours(x)
            torch.compiler.reset()
            compiled = torch.compile(ours, backend="eager", fullgraph=True)(x)
            assert {it.dtype for it in (ours(x), watched, compiled)} == {theirs(x).dtype}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_follows_a_torch_with_another_rule(dtype, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: x.to(dtype))
    monkeypatch.setattr(autocast, "_ask_torch", autocast._ask_torch.__wrapped__)
    x = torch.ones(3, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert opkiln.torch.rms_norm(x, 8).dtype is dtype
        assert opkiln.torch.rms_norm(x, 8, residual=x)[0].dtype is dtype
