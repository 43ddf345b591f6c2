"""A kernel that is loaded in one context, and the limits on its launches."""

import math

from errors import Result, require
from gpus import DEFAULT_SHARED_BYTES, MULTIPROCESSORS

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_REGISTERS_PER_BLOCK = 65536


def _round_up(value, step):
    return -(-value // step) * step


class Function:
    def __init__(self, gpu, symbol, kernel, variables):
        self.gpu, self.symbol, self.kernel = gpu, symbol, kernel
        self.max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - kernel.static_shared_bytes
        self.variables = variables  # The addresses of its module's, by symbol.
        self.allows_large_clusters = False
        self.library = None  # Built at the first launch.

    def allow_dynamic_shared(self, size):
        total = size + self.kernel.static_shared_bytes
        require(
            total <= self.gpu.max_shared_bytes,
            Result.INVALID_VALUE,
            f"{total} bytes of shared memory exceed the GPU's {self.gpu.max_shared_bytes}",
        )
        self.max_dynamic_shared_bytes = size

    def resident_blocks(self, threads):
        """On one multiprocessor, by its threads alone."""
        return min(self.gpu.resident_threads // _round_up(threads, 32), 32)

    def check_options(self, grid, block, cooperative, cluster):
        most = self.resident_blocks(math.prod(block)) * MULTIPROCESSORS
        reason = f"only {most} blocks can run at once"
        require(
            not cooperative or math.prod(grid) <= most, Result.COOPERATIVE_LAUNCH_TOO_LARGE, reason
        )
        if cluster:
            require(self.gpu.capability >= 90, Result.INVALID_VALUE, "this GPU has no clusters")
            fits = math.prod(cluster) <= (16 if self.allows_large_clusters else 8)
            divides = not any(blocks % each for blocks, each in zip(grid, cluster))
            require(fits and divides, Result.INVALID_CLUSTER_SIZE, f"no cluster can be {cluster}")

    def check_launch(self, grid, block, shared_bytes):
        for what, shape, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
            for axis, size, limit in zip("xyz", shape, limits):
                reason = f"{what} {axis} is {size}, not from 1 to {limit}"
                require(1 <= size <= limit, Result.INVALID_VALUE, reason)
        threads = math.prod(block)
        require(
            threads <= self.kernel.max_threads,
            Result.INVALID_VALUE,
            f"{threads} threads exceed the kernel's bound of {self.kernel.max_threads}",
        )
        # Registers are given out by eights, and to four warps at a time.
        require(
            _round_up(self.kernel.registers, 8) * _round_up(threads, 128) <= _REGISTERS_PER_BLOCK,
            Result.LAUNCH_OUT_OF_RESOURCES,
            f"{threads} threads cannot have {self.kernel.registers} registers each",
        )
        require(
            shared_bytes <= self.max_dynamic_shared_bytes,
            Result.INVALID_VALUE,
            f"{shared_bytes} bytes of dynamic shared memory exceed the "
            f"{self.max_dynamic_shared_bytes} that the kernel has opted in to",
        )
