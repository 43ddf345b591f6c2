"""The norms and softmax on a GPU, against its copy bandwidth, torch eager and torch.compile.

"forward" and "backward" are the GPU's time alone. "both" is wall time, with the host's work, so it
is judged against torch but not against the bandwidth.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import opkiln.torch
import torch
import torch.nn.functional as F
from harness import duration, interleave

WIDTHS = {
    torch.bfloat16: [64, 128, 768, 1024, 2048, 4096, 5120, 8192, 16384, 32768],
    torch.float32: [64, 128, 768, 4096, 16384, 32768],
}
SAMPLES = 8


def plain(norm):
    return lambda x, *parameters: norm(x, x.shape[-1:], *parameters, eps=1e-5)


def their_residual_norm(x, residual, weight):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-5), total


def their_causal_softmax(x):
    future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
    future = future.triu(x.shape[-1] - x.shape[-2] + 1)
    return (x * 0.1).masked_fill(future, -10000).softmax(-1)


class Op(NamedTuple):
    ours: Callable
    theirs: Callable
    # What each input has a value for: an element, a column, or a column of each sample.
    inputs: str
    # The traffic of each pass, in copies of x.
    copies: tuple = (1, 1.5)


OPS = {
    "layer_norm": Op(plain(opkiln.torch.layer_norm), plain(F.layer_norm), "ecc"),
    "rms_norm": Op(plain(opkiln.torch.rms_norm), plain(F.rms_norm), "ec"),
    "rms_norm with a residual": Op(
        lambda x, residual, w: opkiln.torch.rms_norm(x, w.shape, w, 1e-5, residual=residual),
        their_residual_norm,
        "eec",
        (2, 2),
    ),
    "modulated layer_norm": Op(
        lambda x, a, b: opkiln.torch.layer_norm(x, x.shape[-1:], scale=a, shift=b),
        lambda x, a, b: F.layer_norm(x, x.shape[-1:]) * (1 + a) + b,
        "ess",
    ),
    "softmax": Op(
        lambda x: opkiln.torch.scaled_softmax(x, 0.1), lambda x: (x * 0.1).softmax(-1), "e"
    ),
    "causal softmax": Op(
        lambda x: opkiln.torch.scaled_softmax(x, 0.1, causal=True), their_causal_softmax, "e"
    ),
}
PLAIN_NORMS = list(OPS)[:2]


class Case(NamedTuple):
    name: str
    dtype: torch.dtype
    width: int
    # By default, enough to outgrow the GPU's cache. With few, the host's time shows.
    rows: int = 0
    # The parameters are then float32.
    autocast: bool = False

    def title(self):
        return f"{self.name} {str(self.dtype)[6:]}{' under autocast' * self.autocast}"


CASES = [
    Case(name, torch.bfloat16, width, rows, autocast)
    for name in PLAIN_NORMS
    for width, rows, autocast in [
        (4096, 2048, False),
        (4096, 2048, True),
        (4096, 0, True),
        (128, 0, True),
    ]
]
CASES += [
    Case(name, dtype, width) for name in PLAIN_NORMS for dtype in WIDTHS for width in WIDTHS[dtype]
]
CASES += [
    Case(name, torch.bfloat16, width) for name in list(OPS)[2:] for width in (1024, 4096, 8192)
]
BANDWIDTH_TARGET = 0.9
BYTES_FOR_A_CASE = 10 << 30


def problem(case):
    # Narrow rows, as in the norms of attention heads, must be many to outgrow the GPU's cache.
    width = case.width
    rows = case.rows or (2**26 // width if width <= 128 else min(32768, 2**29 // width))
    shapes = {"e": (SAMPLES, rows // SAMPLES, width), "c": (width,), "s": (SAMPLES, 1, width)}
    dtypes = {"e": case.dtype, "c": torch.float32 if case.autocast else case.dtype, "s": case.dtype}
    inputs = [
        torch.randn(shapes[kind], device="cuda", dtype=dtypes[kind]).requires_grad_()
        for kind in OPS[case.name].inputs
    ]
    # Each input with a value for each element has an output, whose dtype autocast may change.
    with torch.no_grad():
        outputs = in_setting(case, OPS[case.name].theirs)(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return inputs, [torch.randn_like(output) for output in outputs]


def in_setting(case, call):
    return torch.autocast("cuda", case.dtype)(call) if case.autocast else call


def compiled(name):
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    # Reusing a saved tensor's memory would forbid a second backward pass.
    torch._functorch.config.donated_buffer = False
    # Choices made while other processes shared the GPU must not be kept.
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    return torch.compile(OPS[name].theirs, fullgraph=True, dynamic=False)


def fill_caches(case):
    inputs, dy = problem(case)
    for call in (compiled(case.name), OPS[case.name].ours):
        torch.autograd.grad(in_setting(case, call)(*inputs), inputs, dy)
    del inputs, dy
    torch.cuda.empty_cache()


def on_gpu(action, repeat=3):
    def measure():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(3_000_000)  # The host gets ahead meanwhile.
        action()
        start.record()
        for _ in range(repeat):
            action()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeat

    return measure


def on_clock(action, repeat=5):
    def measure():
        start = time.perf_counter()
        for _ in range(repeat):
            action()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeat

    return measure


def contenders_for(label, call, inputs, dy):
    y = call(*inputs)
    return {
        ("forward", label): on_gpu(lambda: call(*inputs)),
        ("backward", label): on_gpu(lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)),
        ("both", label): on_clock(lambda: torch.autograd.grad(call(*inputs), inputs, dy)),
    }


def compare(case, peers):
    name, width = case.name, case.width
    inputs, dy = problem(case)
    contenders = {"copy": on_gpu(inputs[0].detach().clone)}
    for label, call in {"ours": OPS[name].ours, **peers}.items():
        contenders.update(contenders_for(label, in_setting(case, call), inputs, dy))
    times = interleave(contenders, rounds=3)

    # Each pass moves one tensor of the output's dtype.
    more = (dy[0].element_size() / inputs[0].element_size() - 1) / 2
    forward, backward = (copies + more for copies in OPS[name].copies)
    for part, copies in (
        ("forward", forward),
        ("backward", backward),
        ("both", forward + backward),
    ):
        ours = times[part, "ours"]
        bandwidth = copies * times["copy"] / ours
        ratios = {label: times[part, label] / ours for label in peers}
        missed = min(ratios.values()) < 1
        if part != "both" and not case.rows and width >= (4096 if name in PLAIN_NORMS else 1024):
            missed |= bandwidth < BANDWIDTH_TARGET
        against = ", ".join(f"{label} {ratio:.2f}x" for label, ratio in ratios.items())
        print(
            f"{case.title()} {dy[0].numel() // width}x{width} {part}: {duration(ours)},"
            f" {bandwidth:.0%} of copy, {against}{' MISSED' * missed}",
            flush=True,
        )


def main():
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    # torch.compile takes seconds for each case, so processes do that side by side first.
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // BYTES_FOR_A_CASE)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_caches, CASES))
    for case in CASES:
        compare(case, {"eager": OPS[case.name].theirs, "compile": compiled(case.name)})


if __name__ == "__main__":
    main()
