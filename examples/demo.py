"""Loads cpu_adam cold and warm, steps GPT-2's parameters, and checks them against float64."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import opkiln

SETTINGS = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
STEPS = 3
TIME_A_LOAD = """
import opkiln, time
start = time.perf_counter()
opkiln.load_op("cpu_adam")
print(time.perf_counter() - start)
"""


def command(*arguments: str) -> subprocess.CompletedProcess[str]:
    program = Path(sys.executable).with_name("opkiln")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


def report(*arguments: str) -> Any:
    return json.loads(command(*arguments, "--json").stdout)


def gpt2_shapes(width: int = 768, layers: int = 12) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * layers, *norm]


def show_loads() -> None:
    for case in ("cold (empty cache, no daemon)", "warm (new process)"):
        seconds = float(subprocess.check_output([sys.executable, "-c", TIME_A_LOAD]))
        print(f"load_op('cpu_adam'), {case}: {seconds * 1e3:.1f} ms")
    stats, (hit,) = report("stats"), report("explain", "cpu_adam")
    print(f"  {hit['name']}, built by {hit['detail']}")
    print(f"  {stats['compiles']} compile, {stats['local_hits']} hit")


def reference(start: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    lr, beta1, beta2, eps, weight_decay = SETTINGS.values()
    p, g = start.astype(np.float64), gradient.astype(np.float64)
    m, v = np.zeros_like(p), np.zeros_like(p)
    for step in range(1, STEPS + 1):
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        update = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
        p = p * (1 - lr * weight_decay) - lr * update
    return p


def show_steps() -> None:
    sizes = [math.prod(shape) for shape in gpt2_shapes()]
    total, random = sum(sizes), np.random.default_rng(0)
    start, gradient = (random.random(total, np.float32) - 0.5 for _ in range(2))
    arrays = [start.copy(), gradient, np.full(total, 0, np.float32), np.full(total, 0, np.float32)]
    tensors = [np.split(array, np.cumsum(sizes)[:-1]) for array in arrays]
    adam = opkiln.load_op("cpu_adam")
    for step in range(1, STEPS + 1):
        began = time.perf_counter()
        adam.step(*tensors, step=step, adamw=True, **SETTINGS)
        seconds = time.perf_counter() - began
        print(
            f"AdamW step {step}, {total / 1e6:.0f}M parameters in {len(sizes)} tensors: "
            f"{seconds * 1e3:.0f} ms ({total / seconds / 1e9:.2f} billion a second)"
        )
    blocks = [slice(first, first + 2**15) for first in range(0, total, 2**15)]
    worst = np.max(
        [np.abs(arrays[0][at] - reference(start[at], gradient[at])).max() for at in blocks]
    )
    if not worst < 1e-6:
        sys.exit(f"the parameters are off by up to {worst}")
    print(f"  every parameter is within {worst:.1e} of a float64 reference")


def show_cuda() -> None:
    began = time.perf_counter()
    built = command("prewarm", "fused_optim", "--arch", "9.0", "--json")
    seconds = time.perf_counter() - began
    kernels = [entry for entry in json.loads(built.stdout) if "sm_90" in entry["name"]]
    if built.returncode == 0:
        print(f"multi-tensor Adam and the rest of fused_optim for sm_90: {seconds:.1f} s")
        print(f"  {len(kernels)} kernels by {kernels[0]['detail']}, compiled but not run")
    else:
        print(f"No CUDA kernel was compiled: {kernels[0]['detail']}")


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        os.environ["OPKILN_CACHE_DIR"] = store
        try:
            show_loads()
            show_steps()
            show_cuda()
        finally:
            command("daemon", "stop")


if __name__ == "__main__":
    main()
