"""The norms on the CPU, forward with backward, against the memory floor and torch."""

import ctypes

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


def forward_and_backward(module, x, dy):
    return timed(lambda: torch.autograd.grad(module(x), (x, *module.parameters()), dy))


def floor(x, dy):
    """Integer operations with the same traffic: one read and a write, then two and a write."""
    x, dy = x.detach().view(torch.int32), dy.view(torch.int32)
    return timed(lambda: (x.clone(), x + dy))


def main():
    reuse_pages()
    print(f"{torch.get_num_threads()} threads")
    for dtype, allowance in ALLOWANCE.items():
        for rows, width in SHAPES:
            x = torch.randn(rows, width).to(dtype).requires_grad_()
            dy = torch.randn(rows, width).to(dtype)
            for name in ("LayerNorm", "RMSNorm"):
                contenders = {
                    label: forward_and_backward(getattr(home, name)(width, dtype=dtype), x, dy)
                    for label, home in (("ours", opkiln.torch), ("torch", torch.nn))
                }
                times = interleave({**contenders, "floor": floor(x, dy)}, rounds=11, warmup=2)
                case = f"{name} {rows}x{width} {dtype}"
                report(case, times["ours"], "memory floor", times["floor"], 1 / allowance)
                report(case, times["ours"], "torch", times["torch"])


main()
