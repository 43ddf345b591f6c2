"""What the hooks cost an interpreter, and a step through a shim against DeepSpeed's own op."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import opkiln
import torch
from harness import duration, interleave, report, timed
from opkiln._frameworks.deepspeed import cpu_adam
from peers import deepspeed_cpu_adam, deepspeed_step, flat


def show_start():
    startup = Path(opkiln.__file__).parent / "_frameworks" / "startup"
    start = functools.partial(subprocess.run, [sys.executable, "-c", ""], check=True)
    contenders = {
        name: timed(functools.partial(start, env={**os.environ, "PYTHONPATH": path}))
        for name, path in (("plain", ""), ("hooked", str(startup)))
    }
    seconds = interleave(contenders, 200)
    added = duration(seconds["hooked"] - seconds["plain"])
    print(f"the hooks add {added} to a start of {duration(seconds['plain'])} (target 2 ms)")


def compare_steps():
    arrays = [flat(torch.float32) for _ in range(4)]
    ops = {"shim": cpu_adam, "own": deepspeed_cpu_adam()}
    steps = {name: timed(deepspeed_step(op, arrays)) for name, op in ops.items()}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        seconds = interleave(steps, 9)
        case = f"Adam over GPT-2 through the shim, {threads} thread(s)"
        report(case, seconds["shim"], "DeepSpeed", seconds["own"], 0.97)


show_start()
compare_steps()
