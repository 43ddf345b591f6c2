"""The host's CPU time for a norm's two passes, on a simulated GPU that drops launches.

No kernel runs, so a memory-efficient norm never gets its answer and takes its longest way.
"""

import functools
import os
import sys
import time
from pathlib import Path

if os.environ.get("SIMULATOR_LAUNCHES") != "drop":
    simulator = Path(__file__).parents[1] / "simulator" / "run"
    variables = {**os.environ, "SIMULATOR_LAUNCHES": "drop"}
    os.execve(simulator, [simulator, sys.executable, __file__], variables)

import opkiln.torch
import torch
from harness import interleave, report, timed

PLACEMENT = dict(device="cuda", dtype=torch.bfloat16)


def both_passes(norm, x, dy):
    inputs = x, *norm.parameters()
    return timed(lambda: torch.autograd.grad(norm(x), inputs, dy), 20, time.process_time)


def compare(name, x, dy):
    norms = {
        "torch": getattr(torch.nn, name),
        name: getattr(opkiln.torch, name),
        "memory_efficient": functools.partial(getattr(opkiln.torch, name), memory_efficient=True),
    }
    contenders = {key: both_passes(it(x.shape[1], **PLACEMENT), x, dy) for key, it in norms.items()}
    for threaded in (True, False):
        with torch.autograd.set_multithreading_enabled(threaded):
            times = interleave(contenders, rounds=60, warmup=2)
        case = name if threaded else f"{name} without autograd's thread"
        report(case, times[name], "torch", times["torch"], 1 / 1.2)
        lean = times["memory_efficient"]
        report(f"{case}, memory_efficient", lean, "torch", times["torch"], 1 / 1.5)


def main():
    x, dy = (torch.empty(2048, 4096, **PLACEMENT) for _ in range(2))
    for name in ("LayerNorm", "RMSNorm"):
        compare(name, x.requires_grad_(), dy)


main()
