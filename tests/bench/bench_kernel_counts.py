"""The hot kernels' work, as the simulated GPU and ptxas count it. Nothing here is a time."""

import functools
import re
import subprocess
import sys
import tempfile

from support.devices import SimulatedGpu
from support.driver import KEEPING_PTX, has_real_driver, open_driver
from support.kernel_counts import count_norm, count_step
from support.machine_code import compile_variant
from support.node import Node
from support.norms import NORMS

F32, BF16 = "float32", "bfloat16"

# Each case's dtypes, and its target against the plain kernel.
NORM_CASES = {
    "autocast, float32 weight": (dict(y=F32, weight=F32), 1.25),
    "autocast, bf16 weight": (dict(y=F32), 1.25),
    "residual": (dict(residual=BF16), 1.3),
    "autocast, float32 residual": (dict(residual=F32, y=F32, parameters=F32), None),
}
MASTERS = dict(p=F32, g=BF16, m=F32, v=F32, copy_to=BF16)
STEPS = {
    "AdamW bf16": ("adam", dict.fromkeys("pgmv", BF16), dict(step=9, weight_decay=0.1)),
    "AdamW bf16, stochastic": ("adam", dict.fromkeys("pgmv", BF16), dict(step=9, _stochastic=True)),
    "AdamW float32": ("adam", dict.fromkeys("pgmv", F32), dict(step=9)),
    "AdamW, master weights": ("adam", MASTERS, dict(step=9, _follows_copy=True)),
    "LAMB bf16, both passes": ("lamb", dict.fromkeys("pgmv", BF16), dict(step=9)),
    "Lion bf16": ("lion", dict.fromkeys("pgm", BF16), {}),
    "SGD bf16": ("sgd", dict.fromkeys("pgm", BF16), dict(momentum=0.9)),
}


@functools.cache
def machine_code(op, symbol):
    declaration = subprocess.check_output(["c++filt", symbol], text=True)
    return compile_variant(op, re.search(r"opkiln::[^(]*", declaration)[0])


def verdict(value, target):
    return f" (target {target}: {'met' if value <= target else 'MISSED'})" if target else ""


def print_row(case, op, counts, remark=""):
    code = machine_code(op, counts.kernel)
    executed = "".join(f"{number:8.1f}" for number in counts[1:])
    print(f"{case:56}{executed}{len(code.sass()):7}{code.registers:11}  {remark}", flush=True)


def print_norms(gpu, norm, width, cases):
    plain = count_norm(gpu, norm, width)
    results = {case: count_norm(gpu, norm, width, **NORM_CASES[case][0]) for case in cases}
    for index, direction in enumerate(["forward", "backward"]):
        print_row(f"{norm} {width} {direction}", norm, plain[index])
        for case, passes in results.items():
            ratio = passes[index].instructions / plain[index].instructions
            remark = f"{ratio:.2f}x{verdict(ratio, NORM_CASES[case][1])}"
            print_row(f"  {case}", norm, passes[index], remark)


def print_steps(gpu):
    results = {
        case: count_step(gpu, name, dtypes, **options)
        for case, (name, dtypes, options) in STEPS.items()
    }
    for case, counts in results.items():
        print_row(case, "fused_optim", counts)
    size = machine_code("fused_optim", results["AdamW bf16"].kernel).shortest_loop(loads=4)
    print(f"AdamW's loop over 8 bf16 elements: {size} SASS instructions{verdict(size, 300)}")


def print_counts():
    gpu = SimulatedGpu(open_driver())
    print("For each element, PTX instructions executed and bytes; then the sm_90 cubin's figures")
    print(f"{'':56}{'PTX':>8}{'loaded':>8}{'stored':>8}{'SASS':>7}{'registers':>11}")
    for norm in NORMS:
        print_norms(gpu, norm, 4096, NORM_CASES)
        print_norms(gpu, norm, 128, list(NORM_CASES)[:2])
    print_steps(gpu)


def main():
    """The simulator needs a daemon of its own, whose cubins keep their PTX."""
    if has_real_driver():
        print("skipped: the simulator would hide this machine's real driver")
        return
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, **KEEPING_PTX)
        status = subprocess.call([sys.executable, __file__, "--simulated"], env=node.env)
        node.stop()
    sys.exit(status)


print_counts() if "--simulated" in sys.argv else main()
