"""Compiles softmax kernels for an H100 with the real Triton, which needs no GPU for that."""

import argparse
import hashlib
import json
import os
import statistics
import time

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def softmax(x, y, n, width: tl.constexpr, scale: tl.constexpr):
    tl.static_assert(scale > 0)
    at = tl.program_id(0) * n + tl.arange(0, width)
    row = tl.load(x + at, mask=tl.arange(0, width) < n, other=-float("inf")) * scale
    powers = tl.exp(row - tl.max(row))
    tl.store(y + at, powers / tl.sum(powers), mask=tl.arange(0, width) < n)


class Counted(ASTSource):
    compiles = 0

    def make_ir(self, *arguments):
        Counted.compiles += 1
        if options.fork and os.fork():
            os._exit(0)
        if options.pause:
            print("compiling", flush=True)
            input()
        return super().make_ir(*arguments)


def build(scale):
    types = {"x": "*fp32", "y": "*fp32", "n": "i32", "width": "constexpr", "scale": "constexpr"}
    source = Counted(softmax, types, {"width": 1024, "scale": scale})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32))


def seconds_for(scales):
    start = time.perf_counter()
    for scale in scales:
        build(scale)
    return time.perf_counter() - start


parser = argparse.ArgumentParser()
parser.add_argument("count", type=int)
parser.add_argument("--together", action="store_true", help="wait for a line before the start")
parser.add_argument("--pause", action="store_true", help="wait for a line within each compile")
parser.add_argument("--fork", action="store_true", help="leave the compile to a forked child")
parser.add_argument("--fail", action="store_true", help="first fail twice, and wait for a line")
parser.add_argument("--hits", type=int, default=1, help="how often to time a warm hit")
options = parser.parse_args()
failures = []  # Their tracebacks keep Triton's cache managers alive.
for _ in range(2 * options.fail):
    try:
        build(0)
    except triton.CompilationError as error:
        failures.append(error)
triton.runtime.cache.triton_key()  # Half a second of hashing Triton itself, with or without us.
if options.together or options.fail:
    print("ready", flush=True)
    input()
scales = range(1, options.count + 1)
seconds = seconds_for(scales)
hit = statistics.median(seconds_for([1]) for _ in range(options.hits))
kernel = build(1)
report = {
    "compiles": Counted.compiles,
    "seconds": seconds,
    "hit": hit,
    "cubin": hashlib.sha256(kernel.asm["cubin"]).hexdigest(),
    "folder": os.path.dirname(kernel.metadata_group["softmax.cubin"]),
}
print(json.dumps(report))
