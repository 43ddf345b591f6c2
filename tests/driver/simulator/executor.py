"""Hands launches to shim/executor.cpp, and turns its death into an error."""

import itertools
import os
import re
import select
import socket
import struct
import subprocess
import tempfile

from errors import DriverError, Result
from memory import BASE

_ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_leaks=0:print_legend=0:quarantine_size_mb=1:malloc_context_size=0",
    "PATH": os.defpath,
}


def _sized(data):
    return struct.pack("Q", len(data)) + data


class Executor:
    def __init__(self, program, memory, caller):
        self._program, self._memory, self._caller = program, memory, caller
        self._process = None
        self._launches = 0

    def run(self, function, grid, block, shared_bytes, arguments):
        if self._process is None:
            self._start()
        index = function.gpu.index
        allocations = list(itertools.chain(*self._memory.allocations[index].items()))
        # Alternating the order of blocks and warps shows results that depend on it.
        backwards = self._launches % 2
        self._launches += 1
        request = [
            struct.pack(
                "2Q8I", *self._memory.window(index), *grid, *block, shared_bytes, backwards
            ),
            _sized(bytes(function.library) + b"\0"),
            _sized(struct.pack(f"{len(allocations)}Q", *allocations)),
            _sized(struct.pack(f"{len(function.variables)}Q", *function.variables.values())),
            struct.pack("Q", len(arguments)),
            *map(_sized, arguments),
        ]
        self._connection.sendall(b"".join(request))
        if self._connection not in select.select([self._connection, self._caller], [], [])[0]:
            self._process.kill()
            raise ConnectionError("the caller ended while its kernel ran")
        if not self._connection.recv(1, socket.MSG_WAITALL):
            raise self._fault(function)

    def _start(self):
        self._connection, theirs = socket.socketpair()
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [self._program],
                stdin=theirs,
                stderr=self._report,
                pass_fds=[self._memory.file],
                env=_ENVIRONMENT,
            )
        self._connection.sendall(struct.pack("2Qi", BASE, self._memory.size, self._memory.file))

    def _fault(self, function):
        self._process.wait()
        self._process = None
        with self._connection, self._report:
            self._report.seek(0)
            report = self._report.read().partition("SUMMARY")[0].strip()
        result = Result.LAUNCH_FAILED
        if "misaligned address" in report:
            result = Result.MISALIGNED_ADDRESS
        elif address := re.search(r"AddressSanitizer: .* address (0x\w+)", report):
            result = Result.ILLEGAL_ADDRESS
            report = f"{self._memory.describe(int(address[1], 16))}, {report}"
        return DriverError(result, f"{function.symbol} on GPU {function.gpu.index}: {report}")
