"""scaled_softmax, and the norms with a residual, an offset, a scale and a shift, against torch's
operations in float64."""

import io
import itertools

import opkiln.torch
import pytest
import torch
import torch.nn.functional as F
from opkiln.torch._norms import kernels
from support.norm_situations import SITUATIONS, Watching
from support.pairwise import pairwise
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

STEP = {torch.float64: 1e-12, torch.float32: 3e-5, torch.bfloat16: 2**-6}
SHAPES = {
    "x": (2, 5, 24),
    "residual": (2, 5, 24),
    "weight": (24,),
    "bias": (24,),
    "scale": (2, 24),
    "shift": (2, 24),
}


def ours(centered, x, weight=None, bias=None, **more):
    if centered:
        return opkiln.torch.layer_norm(x, 24, weight, bias, 1e-5, **more)
    return opkiln.torch.rms_norm(x, 24, weight, 1e-5, **more)


def theirs(
    centered, x, weight=None, bias=0, residual=None, weight_offset=0, scale=None, shift=None
):
    total = x if residual is None else x + residual
    y = (F.layer_norm if centered else F.rms_norm)(total, (24,), eps=1e-5)
    y = (y if weight is None else y * (weight + weight_offset)) + bias
    scale, shift = (
        0 if it is None else it[:, None] if it.dim() == 2 < x.dim() else it for it in (scale, shift)
    )
    y = y * (1 + scale) + shift
    return y if residual is None else (y, total)


def their_softmax(x, scale, mask=None, causal=False):
    hidden = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    hidden = hidden if mask is None else hidden | mask.bool()
    hidden = hidden | causal & torch.ones_like(hidden).triu(x.shape[-1] - x.shape[-2] + 1)
    powers = (x * scale).exp() * ~hidden
    return powers / (powers.sum(-1, keepdim=True) + hidden.all(-1, keepdim=True))


def draw(names, place, dtype=torch.float64, **shapes):
    torch.manual_seed(0)
    # Halves and their sums are exact in every dtype.
    return {
        name: (torch.randint(-8, 8, {**SHAPES, **shapes}[name]) / 4)
        .to(place, dtype)
        .requires_grad_()
        for name in names
    }


def results_of(call, inputs, **options):
    outputs = call(**inputs, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [
        torch.arange(it.numel(), device=it.device).view(it.shape) % 7 / 4 - 1 for it in outputs
    ]
    loss = sum((it * weight).sum() for it, weight in zip(outputs, weights))
    return [*outputs, *torch.autograd.grad(loss, list(inputs.values()))]


def assert_matches(call, judge, inputs, **options):
    wide = {name: it.detach().double().requires_grad_() for name, it in inputs.items()}
    actual, expected = results_of(call, inputs, **options), results_of(judge, wide, **options)
    step = STEP[inputs["x"].dtype]
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            one.double(), other, rtol=step, atol=step * other.abs().max().item()
        )
    assert [it.dtype for it in actual[-len(inputs) :]] == [it.dtype for it in inputs.values()]
    return actual


def bound(function, centered):
    return lambda **arguments: function(centered, **arguments)


@pytest.mark.parametrize("centered", [True, False])
def test_every_mix_of_the_norms_extras(centered, place):
    optional = ["residual", "weight", "scale", "shift", *["bias"] * centered]
    switches = [[False, True]] * len(optional)
    # The extras are folded into each other, so one dtype tries all of their combinations.
    every_mix = itertools.product([torch.float64], *switches)
    for dtype, *flags in [*every_mix, *pairwise(STEP, *switches)]:
        inputs = draw(["x", *itertools.compress(optional, flags)], place, dtype)
        for offset in [0.0, 1.0][: 1 + ("weight" in inputs)]:
            y, *_ = assert_matches(
                bound(ours, centered), bound(theirs, centered), inputs, weight_offset=offset
            )
            assert y.dtype is dtype


@pytest.mark.parametrize("shape", [(24,), (1, 24), (2, 1, 24), (1, 5, 24), (2, 5, 24)])
def test_the_shapes_of_a_scale(shape, place):
    inputs = draw(["x", "weight", "scale", "shift"], place, scale=shape)
    assert_matches(bound(ours, True), bound(theirs, True), inputs)


def test_a_float32_residual_stays_float32(place):
    inputs = draw(["x", "weight"], place, torch.bfloat16) | draw(["residual"], place, torch.float32)
    y, total, *_ = assert_matches(bound(ours, False), bound(theirs, False), inputs)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def test_a_dit_block_takes_one_call_of_the_op_each_way(place, monkeypatch):
    calls, built_in = [], kernels.built_in
    monkeypatch.setattr(kernels, "built_in", lambda name: calls.append(name) or built_in(name))
    inputs = draw(["x", "residual", "scale"], place, scale=(2, 48))
    scale, shift = inputs["scale"].chunk(2, dim=1)
    norm = opkiln.torch.LayerNorm(24, elementwise_affine=False)
    y, total = norm(inputs["x"], residual=inputs["residual"], scale=scale, shift=shift)
    assert y.grad_fn is total.grad_fn
    (y * total).sum().backward()
    assert calls == ["layer_norm"] * 2


def test_a_module_with_an_offset_starts_as_the_identity():
    norm, x = opkiln.torch.RMSNorm(24, weight_offset=1.0), torch.randn(3, 24)
    assert not norm.weight.any()
    norm.reset_parameters()
    torch.testing.assert_close(norm(x), F.rms_norm(x, (24,)))


def test_wrong_calls():
    x = torch.randn(2, 5, 24)
    for call, message in [
        (lambda: ours(True, x, scale=torch.ones(5, 24)), r"one has \(5, 24\)"),
        (lambda: ours(True, x, weight_offset=1.0), "there is none"),
        (lambda: opkiln.torch.scaled_softmax(x, 1, torch.zeros(24)), "bool or uint8"),
        (lambda: opkiln.torch.scaled_softmax(x, 1, x[:, :3] > 0), "must broadcast"),
        (lambda: opkiln.torch.scaled_softmax(x, torch.ones(())), "must be a number"),
        (lambda: opkiln.torch.scaled_softmax(x.long(), 1), "must be float16"),
        (lambda: opkiln.torch.scaled_softmax(x[0, 0], 1, causal=True), "2 or more dimensions"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("dtype", STEP)
@pytest.mark.parametrize("causal", [False, True])
def test_softmax_with_masks_of_any_layout(dtype, causal, place):
    inputs = draw(["x"], place, dtype, x=(2, 3, 2, 5, 24))
    shapes = [(), (1,), (24,), (5, 1), (2, 1, 2, 1, 24), (24, 5)]
    masks = [torch.rand(shape, device=place) < 0.4 for shape in shapes]
    for mask in [None, *masks[:-1], masks[-1].T.byte()]:
        options = {"scale": 0.7, "mask": mask, "causal": causal}
        assert_matches(opkiln.torch.scaled_softmax, their_softmax, inputs, **options)
        if mask is None or mask.dim() < 5:
            transposed = {"x": inputs["x"][0].transpose(0, 1)}
            assert_matches(opkiln.torch.scaled_softmax, their_softmax, transposed, **options)


class Block(torch.nn.Module):
    """All the new calls, for the situations in which the plain norms are tested."""

    def __init__(self, norm, softmax, place):
        super().__init__()
        self.norm, self.softmax = norm, softmax
        self.weight = torch.nn.Parameter(
            torch.linspace(0, 1, 24, dtype=torch.float64, device=place)
        )

    def forward(self, x):
        y, total = self.norm(False, x, self.weight, residual=x.cos(), weight_offset=1.0)
        y = self.norm(True, y * total, scale=x.mean(-2, keepdim=True), shift=self.weight)
        return self.softmax(y, 0.5, x > 1, causal=True)


def block_pair(place):
    x = draw(["x"], place)["x"].detach()
    return Block(ours, opkiln.torch.scaled_softmax, place), Block(theirs, their_softmax, place), x


@pytest.mark.parametrize(
    "name",
    [
        "dispatch_mode",
        "dispatch_mode_in_the_backward_pass",
        "default_device",
        "wrapper_as_input",
        "wrapper_as_gradient",
        "forward_derivative",
        "jvp",
        "vmap",
        "vmap_of_grad",
        "second_derivative",
        "vmap_of_the_backward_pass",
        "selective_checkpoint",
    ],
)
def test_under_transforms_and_modes(name, place):
    block, judge, x = block_pair(place)
    torch.testing.assert_close(
        SITUATIONS[name](block, x.clone()), SITUATIONS[name](judge, x.clone())
    )


def test_a_checkpoint_whose_first_run_has_a_mode(place):
    block, judge, x = block_pair(place)

    def watched(x):
        with Watching():
            return checkpoint(block, x, use_reentrant=False)

    assert_matches(watched, judge, {"x": x.requires_grad_()})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_in_one_graph_with_the_kernels(backend, place):
    torch.compiler.reset()
    block, judge, x = block_pair(place)
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    for rows in (x, x[:, :4], torch.cat([x, x[:1]])):
        assert_matches(compiled, judge, {"x": rows.clone().requires_grad_()})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results_of(compiled, {"x": x.requires_grad_()})
    wanted = {
        f"opkiln::{op}{end}" for op in ("norm", "scaled_softmax") for end in ("", "_gradients")
    }
    assert wanted <= {event.name for event in profile.events()}


def test_exported_graphs_need_no_opkiln():
    block, judge, x = block_pair("cpu")
    exported = torch.export.export(block, (x,)).module()
    traced = torch.fx.symbolic_trace(block)
    for graph in (exported, traced):
        assert "torch.ops.opkiln" not in graph.code
        torch.testing.assert_close(graph(x), judge(x))


def with_optional_residual(x, residual=None):
    return opkiln.torch.rms_norm(x, 24, residual=residual)


def test_an_fx_graph_with_an_optional_residual_before_and_after_it_is_saved():
    traced, file = torch.fx.symbolic_trace(with_optional_residual), io.BytesIO()
    torch.save(traced, file)
    # So small that float32's eps, in place of float64's, would show.
    x, residual = torch.randn(2, 3, 24, dtype=torch.float64) * 1e-4
    for graph in (traced, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(graph(x), F.rms_norm(x, (24,)))
        total = x + residual
        torch.testing.assert_close(graph(x, residual), (F.rms_norm(total, (24,)), total))
