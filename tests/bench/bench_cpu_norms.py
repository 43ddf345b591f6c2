"""The norms and softmax on the CPU, forward with backward, against the memory floor and torch."""

import ctypes
import itertools
from functools import partial

import opkiln.torch
import torch
from harness import interleave, report, timed

SHAPES = [(4096, 4096), (8192, 1152)]
# How many times the floor's time we may take.
ALLOWANCE = {torch.float32: 1.5, torch.bfloat16: 2}


def reuse_pages():
    """Page faults on fresh outputs would otherwise take longer than any contender's work."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def forward_and_backward(call, inputs, dy):
    return timed(lambda: torch.autograd.grad(call(), inputs, dy))


def floor(x, dy):
    """Integer operations with the same traffic: one read and a write, then two and a write."""
    x, dy = x.detach().view(torch.int32), dy.view(torch.int32)
    return timed(lambda: (x.clone(), x + dy))


def compare(case, ours, peer, theirs, target, x, dy):
    times = interleave({"ours": ours, "theirs": theirs, "floor": floor(x, dy)}, rounds=11, warmup=2)
    case = f"{case} {'x'.join(map(str, x.shape))} {x.dtype}"
    if peer == "torch":
        report(case, times["ours"], "memory floor", times["floor"], 1 / ALLOWANCE[x.dtype])
    report(case, times["ours"], peer, times["theirs"], target)


def compare_norms(x, dy):
    for name, options in [("LayerNorm", {}), ("LayerNorm", {"bias": False}), ("RMSNorm", {})]:
        modules = [
            getattr(it, name)(x.shape[1], dtype=x.dtype, **options)
            for it in (opkiln.torch, torch.nn)
        ]
        ours, theirs = (
            forward_and_backward(partial(it, x), (x, *it.parameters()), dy) for it in modules
        )
        target = 1.5 if name == "LayerNorm" and x.dtype is torch.float32 else None
        compare(name + " with no bias" * len(options), ours, "torch", theirs, target, x, dy)


def compare_softmaxes(x, dy):
    mask = torch.rand(x.shape[0] // 8, x.shape[1]) < 0.2
    heads = x.view(8, *mask.shape)
    for name, options, scores in [
        ("softmax", {}, lambda: heads * 0.1),
        ("masked softmax", {"mask": mask}, lambda: (heads * 0.1).masked_fill(mask, -10000)),
    ]:
        ours = partial(opkiln.torch.scaled_softmax, heads, 0.1, **options)
        calls = ours, lambda it=scores: it().softmax(-1)
        ours, theirs = (forward_and_backward(it, heads, dy.view_as(heads)) for it in calls)
        compare(name, ours, "torch", theirs, None, x, dy)


def compare_fusions(x, dy):
    peer = "our norm with torch's ops"
    norm, residual = opkiln.torch.RMSNorm(x.shape[1], dtype=x.dtype), dy.clone().requires_grad_()
    calls = lambda: norm(x, residual=residual), lambda: (norm(total := x + residual), total)
    ours, theirs = (
        forward_and_backward(it, (x, residual, norm.weight), (dy, dy.clone())) for it in calls
    )
    compare("RMSNorm with a residual", ours, peer, theirs, 1.2, x, dy)

    plain, tokens = (
        opkiln.torch.LayerNorm(x.shape[1], elementwise_affine=False),
        x.view(8, -1, x.shape[1]),
    )
    scale, shift = (dy[:8, None].clone().requires_grad_() for _ in range(2))
    calls = (
        lambda: plain(tokens, scale=scale, shift=shift),
        lambda: plain(tokens) * (1 + scale) + shift,
    )
    ours, theirs = (
        forward_and_backward(it, (tokens, scale, shift), dy.view_as(tokens)) for it in calls
    )
    compare("modulated LayerNorm", ours, peer, theirs, 2, x, dy)


def main():
    reuse_pages()
    print(f"{torch.get_num_threads()} threads")
    for show, dtype, shape in itertools.product(
        (compare_norms, compare_softmaxes, compare_fusions), ALLOWANCE, SHAPES
    ):
        show(torch.randn(shape).to(dtype).requires_grad_(), torch.randn(shape).to(dtype))


main()
