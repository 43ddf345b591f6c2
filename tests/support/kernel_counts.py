"""What the simulated GPU counts while the hot kernels run."""

from typing import NamedTuple

import opkiln

from support.norms import Case, FusedCase
from support.optim import Operands


class Counts(NamedTuple):
    """For each element, over all of a call's launches. `kernel` is the symbol of the longest."""

    kernel: str
    instructions: float
    loaded_bytes: float
    stored_bytes: float


def count(gpu, action, elements):
    with gpu.driver.recording() as calls:
        action()
    launches = calls.launches()
    longest = max(launches, key=lambda launch: launch["thread_instructions"])
    keys = "thread_instructions", "loaded_bytes", "stored_bytes"
    totals = (sum(launch[key] for launch in launches) / elements for key in keys)
    return Counts(longest["kernel"], *totals)


def count_norm(gpu, norm, width=4096, dtype="bfloat16", *, residual=None, **dtypes):
    """Both passes. Each multiprocessor gets as many rows as an H100's would of 2048 x 4096."""
    rows = 2**16 * gpu.driver.get("cuDeviceGetAttribute", 16, gpu.index) // width
    if residual:
        case = FusedCase(gpu, norm, 0, rows, width, dtype, residual=residual, bias=False, **dtypes)
    else:
        case = Case(gpu, norm, rows, width, dtype, **dtypes)
    return [count(gpu, action, rows * width) for action in (case.forward, case.backward)]


def count_step(gpu, name, dtypes, **options):
    """A step over a list that fills a launch."""
    sizes = [8192] * 50
    operands = Operands(gpu, dtypes, sizes)
    step = opkiln.load_op("fused_optim")[name]
    return count(gpu, lambda: step(**operands.tensors, **options), sum(sizes))
