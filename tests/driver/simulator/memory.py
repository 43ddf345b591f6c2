"""Device memory: one sparse file that the executor maps, with a window for each GPU.

Its addresses are mapped in no other process, so host code that follows one crashes, as it should.
"""

import os

from errors import DriverError, Result, require

BASE = 0x3000_0000_0000
_WINDOW = 4 << 30
_MARGIN = 4096
_ALIGNMENT = 256


class Memory:
    def __init__(self, gpu_count):
        self.size = gpu_count * _WINDOW
        self.file = os.memfd_create("device memory")
        os.ftruncate(self.file, self.size)
        # For each GPU, sizes by address, in rising order.
        self.allocations = [{} for _ in range(gpu_count)]

    def window(self, index):
        """The start and length of what a GPU has in use, with a margin at both ends."""
        start = BASE + index * _WINDOW
        address, size = next(reversed(self.allocations[index].items()), (start, 0))
        return start, address + size + _MARGIN - start

    def allocate(self, index, size):
        require(size > 0, Result.INVALID_VALUE, "cannot allocate 0 bytes")
        start, used = self.window(index)
        offset = used + -used % _ALIGNMENT
        require(offset + size + _MARGIN <= _WINDOW, Result.OUT_OF_MEMORY, "out of memory")
        self.allocations[index][start + offset] = size
        self.poison(start + offset, size)
        return start + offset

    def poison(self, address, size):
        self.write(address, b"\xff" * size)

    def free(self, address):
        index = self.owner(address)
        known = index is not None and self.allocations[index].pop(address, None)
        require(known, Result.INVALID_VALUE, f"{address:#x} is not the start of an allocation")

    def owner(self, address):
        return (address - BASE) // _WINDOW if 0 <= address - BASE < self.size else None

    def read(self, address, size):
        self._check(address, size)
        return os.pread(self.file, size, address - BASE)

    def write(self, address, data):
        self._check(address, len(data))
        os.pwrite(self.file, data, address - BASE)

    def describe(self, address):
        index = self.owner(address)
        if index is None or not self.allocations[index]:
            return f"{address:#x} is not allocated device memory"
        start, size = min(
            self.allocations[index].items(),
            key=lambda item: max(item[0] - address, address - sum(item)),
        )
        return f"{address:#x} is at offset {address - start} from {size} bytes on GPU {index}"

    def _check(self, address, size):
        index = self.owner(address)
        if index is None or size > self.allocations[index].get(address, 0):
            reason = f"no allocation of at least {size} bytes starts at {address:#x}"
            raise DriverError(Result.INVALID_VALUE, reason)
