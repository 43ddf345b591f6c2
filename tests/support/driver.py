"""Controls the test driver, the stand-in for libcuda.so.1 of docs/contributing/testing.md."""

import contextlib
import ctypes
import functools
import json
import os
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
LIBRARY = TESTS.parent / "build" / "test-driver" / "libcuda.so.1"


def environment(gpus="9.0", version="13.0", *, log=None, sources=(), fail=None):
    """Variables that give a new process these GPUs and a driver for this CUDA version.

    `log` is a file for `read_calls`, `sources` are the ops whose kernels it may launch besides the
    built-ins, and `fail` is as for `Driver.failing`. The process can import `support`.
    """
    major, minor = map(int, version.split("."))
    return {
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
        "PYTHONPATH": str(TESTS),
        "CUDA_VISIBLE_DEVICES": None,
        "TEST_DRIVER_GPUS": gpus,
        "TEST_DRIVER_VERSION": str(1000 * major + 10 * minor),
        "TEST_DRIVER_LOG": log,
        "TEST_DRIVER_SOURCES": ":".join(map(str, sources)),
        "TEST_DRIVER_FAIL": ",".join(f"{name}={error}" for name, error in (fail or {}).items()),
    }


class Calls(list):
    """Driver calls in order.

    Each is a dict with its `name`, `pid`, `thread`, the GPU whose `context` was current, whether
    that was a `green` one, and an `error` if it failed. A launch adds `kernel`, `grid`, `block`,
    `stream`, `cooperative` and `cluster`; a load, `target`.
    """

    def named(self, name):
        return [call for call in self if call["name"] == name]

    def names(self):
        return {call["name"] for call in self}


def read_calls(log):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return Calls(map(json.loads, lines))


@functools.lru_cache(maxsize=None)
def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "testDriverControl")
    except OSError:
        return False


class DriverError(Exception):
    pass


class Driver:
    """The test driver in this process. Once it is loaded, dlopen("libcuda.so.1") finds it."""

    def __init__(self):
        assert not has_real_driver(), "the test driver must not hide a real one"
        self._library = ctypes.CDLL(str(LIBRARY))
        self._unused = []
        self.call("cuInit", 0)

    def call(self, name, *arguments):
        words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        if result := self._library[name](*words):
            error, reason = ctypes.c_char_p(), ctypes.c_char_p()
            self._library.cuGetErrorName(result, ctypes.byref(error))
            self._library.cuGetErrorString(result, ctypes.byref(reason))
            raise DriverError(f"{error.value.decode()}: {reason.value.decode()}")

    def get(self, name, *arguments):
        """Calls a function whose first parameter receives a handle or a number."""
        value = ctypes.c_uint64()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value

    def add_source(self, op, defines=None, include_dirs=()):
        """Names a .cu file or an op's folder. The latest that defines a kernel is its source."""
        self._control("add_source", os.fspath(op), defines or {}, list(map(str, include_dirs)))

    @contextlib.contextmanager
    def current(self, index, green=False):
        """Makes a GPU's primary context current, or a new green one."""
        if green:
            context = self.get("cuCtxFromGreenCtx", self.get("cuGreenCtxCreate", 0, index, 1))
        else:
            context = self.get("cuDevicePrimaryCtxRetain", index)
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", 0)

    @contextlib.contextmanager
    def recording(self):
        """Gives Calls that are filled in when the block ends."""
        calls = Calls()
        with tempfile.NamedTemporaryFile() as log:
            self._control("set_log", log.name)
            try:
                yield calls
            finally:
                self._control("set_log", None)
                calls.extend(read_calls(log.name))

    @contextlib.contextmanager
    def failing(self, **errors):
        """Makes functions fail, as in `failing(cuLaunchKernel="OUT_OF_MEMORY")`."""
        self._control("set_failures", errors)
        try:
            yield
        finally:
            self._control("set_failures", {})

    def stream(self, index=0):
        with self.current(index):
            return self.get("cuStreamCreate", 0)

    @contextlib.contextmanager
    def capturing(self, stream):
        """Captures a stream of the current GPU, and gives a function that replays its work."""
        graph = ctypes.c_uint64()
        self.call("cuStreamBeginCapture_v2", stream, 0)
        index = self.get("cuCtxGetDevice")

        def replay():
            with self.current(index):
                self.call("cuGraphLaunch", graph, stream)

        try:
            yield replay
        finally:
            self.call("cuStreamEndCapture", stream, ctypes.byref(graph))

    def upload(self, data, index=0):
        while self._unused:
            self.call("cuMemFree_v2", self._unused.pop())
        if not data:
            return DeviceMemory(self, 0, 0)
        with self.current(index):
            memory = DeviceMemory(self, self.get("cuMemAlloc_v2", len(data)), len(data))
        self.call("cuMemcpyHtoD_v2", memory.address, data, len(data))
        return memory

    def free_later(self, address):
        """The garbage collector may run during a capture or a recording, so this calls nothing."""
        self._unused.append(address)

    def _control(self, *request):
        self.call("testDriverControl", json.dumps(request).encode())


class DeviceMemory:
    def __init__(self, driver, address, size):
        self._driver, self.address, self._size = driver, address, size

    def __del__(self):
        if self.address:
            self._driver.free_later(self.address)

    def read(self):
        data = ctypes.create_string_buffer(self._size)
        if self._size:
            self._driver.call("cuMemcpyDtoH_v2", data, self.address, self._size)
        return data.raw


@functools.lru_cache(maxsize=None)
def open_driver():
    return Driver()
