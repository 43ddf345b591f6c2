"""The norms on a GPU, against its copy bandwidth, torch eager and torch.compile.

"forward" and "backward" are the GPU's time alone. "both" is wall time, with the host's work, so it
is judged against torch but not against the bandwidth.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import opkiln.torch
import torch
import torch.nn.functional as F
from harness import duration, interleave

WIDTHS = {
    torch.bfloat16: [64, 128, 768, 1024, 2048, 4096, 5120, 8192, 16384, 32768],
    torch.float32: [64, 128, 768, 4096, 16384, 32768],
}
CASES = [
    (name, dtype, width)
    for name in ("layer_norm", "rms_norm")
    for dtype, widths in WIDTHS.items()
    for width in widths
]
BANDWIDTH_TARGET, BANDWIDTH_FROM_WIDTH = 0.9, 4096
BYTES_FOR_A_CASE = 10 << 30


def problem(name, dtype, width):
    # Narrow rows, as in the norms of attention heads, must be many to outgrow the GPU's cache.
    rows = 2**26 // width if width <= 128 else min(32768, 2**29 // width)
    shapes = [(rows, width), (width,), (width,)][: 3 if name == "layer_norm" else 2]
    inputs = [torch.randn(shape, device="cuda", dtype=dtype).requires_grad_() for shape in shapes]
    return inputs, torch.randn_like(inputs[0])


def call_of(home, name):
    norm = getattr(home, name)
    return lambda x, *parameters: norm(x, x.shape[-1:], *parameters, eps=1e-5)


def compiled(name):
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    # Reusing a saved tensor's memory would forbid a second backward pass.
    torch._functorch.config.donated_buffer = False
    # Choices made while other processes shared the GPU must not be kept.
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    return torch.compile(call_of(F, name), fullgraph=True, dynamic=False)


def fill_caches(case):
    inputs, dy = problem(*case)
    for call in (compiled(case[0]), call_of(opkiln.torch, case[0])):
        torch.autograd.grad(call(*inputs), inputs, dy)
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


def compare(name, dtype, width, peers):
    inputs, dy = problem(name, dtype, width)
    contenders = {"copy": on_gpu(dy.clone)}
    for label, call in {"ours": call_of(opkiln.torch, name), **peers}.items():
        contenders.update(contenders_for(label, call, inputs, dy))
    times = interleave(contenders, rounds=3)

    for part, copies in (("forward", 1), ("backward", 1.5), ("both", 2.5)):
        ours = times[part, "ours"]
        bandwidth = copies * times["copy"] / ours
        ratios = {label: times[part, label] / ours for label in peers}
        missed = min(ratios.values()) < 1
        if part != "both" and width >= BANDWIDTH_FROM_WIDTH:
            missed |= bandwidth < BANDWIDTH_TARGET
        against = ", ".join(f"{label} {ratio:.2f}x" for label, ratio in ratios.items())
        print(
            f"{name} {str(dtype)[6:]} {len(dy)}x{width} {part}: {duration(ours)},"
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
    for name, dtype, width in CASES:
        compare(name, dtype, width, {"eager": call_of(F, name), "compile": compiled(name)})


if __name__ == "__main__":
    main()
