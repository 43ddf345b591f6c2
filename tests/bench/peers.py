"""Other projects' ops, installed from their packages on first use and kept."""

import functools
import importlib.util
import itertools
import math
import os
import subprocess
import sys

import torch
from support.frameworks import deepspeed_environment
from support.optim import gpt2_shapes
from support.toolchains import HOME

LR, BETA1, BETA2, EPS, WEIGHT_DECAY = 1e-4, 0.9, 0.999, 1e-8, 0.01
SIZES = [math.prod(shape) for shape in gpt2_shapes()]


@functools.cache
def deepspeed_cpu_adam():
    """The module that DeepSpeed's own builder makes for this machine."""
    capability = torch.backends.cpu.get_cpu_capability()
    extensions = HOME / f"deepspeed-ops-{torch.__version__}-{capability}"
    library = extensions / "cpu_adam" / "cpu_adam.so"
    if not library.exists():
        print("building DeepSpeed's cpu_adam, once", flush=True)
        build = "from deepspeed.ops.op_builder import CPUAdamBuilder as B; B().load(verbose=False)"
        environment = {**os.environ, **deepspeed_environment(extensions)}
        subprocess.run([sys.executable, "-c", build], env=environment, check=True)
    spec = importlib.util.spec_from_file_location("cpu_adam", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def flat(dtype):
    """All parameters in one array. All contenders work on the same memory."""
    return torch.empty(sum(SIZES), dtype=dtype).uniform_(0.01, 0.02)


def deepspeed_step(op, arrays):
    """A step over GPT-2's tensors, by a module with the interface of DeepSpeed's cpu_adam."""
    numbers = itertools.count(1)
    op.create_adam(0, LR, BETA1, BETA2, EPS, WEIGHT_DECAY, True, False)
    rows = list(zip(*(array.split(SIZES) for array in arrays)))

    def step():
        number = next(numbers)
        for row in rows:
            op.adam_update(0, number, LR, BETA1, BETA2, EPS, WEIGHT_DECAY, True, *row)

    return step
