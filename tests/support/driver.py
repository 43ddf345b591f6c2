"""Controls the simulated GPU of docs/contributing/testing.md through its driver API."""

import contextlib
import ctypes
import functools
import json
import os
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
LIBRARY = TESTS.parent / "build" / "simulator" / "libcuda.so.1"
_KEEPER = LIBRARY.with_name("libkeep_ptx.so")
# The simulator runs only the kernels of a daemon that was started with this.
KEEPING_PTX = {"LD_PRELOAD": str(_KEEPER)} if _KEEPER.exists() else {}
# Runs the command after it so that torch and the CUDA runtime see the simulator too.
SIMULATE = TESTS / "simulator" / "run"


def environment(gpus="9.0", version="13.0", *, log=None, fail=None, launches=None):
    """Variables that give a new process these GPUs and a driver for this CUDA version.

    `log` is a file for `read_calls`, and `fail` and `launches` are as for `Driver.failing` and
    `Driver.launching`. The process can import `support`, and its torch sees no GPU.
    """
    major, minor = map(int, version.split("."))
    return {
        **KEEPING_PTX,
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
        "PYTHONPATH": str(TESTS),
        "CUDA_VISIBLE_DEVICES": None,
        "SIMULATOR_GPUS": gpus,
        "SIMULATOR_DRIVER_VERSION": str(1000 * major + 10 * minor),
        "SIMULATOR_LOG": log,
        "SIMULATOR_FAIL": _failure_plan(fail or {}),
        "SIMULATOR_LAUNCHES": launches,
    }


def _failure_plan(errors):
    return ",".join(f"{name}={error}" for name, error in errors.items())


class Calls(list):
    """Calls of the driver and the runtime, in order.

    Each is a dict with its `name`, `pid`, `thread`, the GPU whose `context` was current, whether
    that was a `green` one, and an `error` if it failed. A launch adds `kernel`, `grid`, `block`,
    `stream`, `cooperative`, `cluster` and `registers`. If it ran it has `warp_instructions`,
    `thread_instructions`, `loaded_bytes`, `stored_bytes`, `sectors` and `shared_bytes`, and else
    says why it was `dropped`. A load adds `target`, and an operator of torch's `operator`.
    """

    def named(self, name):
        return [call for call in self if call["name"] == name]

    def names(self):
        return {call["name"] for call in self}

    def launches(self):
        return [call for call in self if "kernel" in call]

    def waits(self):
        return [call for call in self if call["name"].endswith("Synchronize")]


def read_calls(log):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return Calls(map(json.loads, lines))


@functools.lru_cache(maxsize=None)
def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "simulatorSetLog")
    except OSError:
        return False


def torch_is_simulated():
    return LIBRARY.name in os.environ.get("LD_PRELOAD", "")


def ptx_keeping():
    """The variables for a node whose kernels are to run on whatever GPU this process has."""
    return {} if has_real_driver() or torch_is_simulated() else KEEPING_PTX


class DriverError(Exception):
    pass


class Driver:
    """The simulator in this process. Once it is loaded, dlopen("libcuda.so.1") finds it."""

    def __init__(self):
        assert not has_real_driver(), "the simulator must not hide a real one"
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
            self._library.simulatorSetLog(os.fsencode(log.name))
            try:
                yield calls
            finally:
                self._library.simulatorSetLog(b"")
                calls.extend(read_calls(log.name))

    @contextlib.contextmanager
    def failing(self, **errors):
        """Makes functions fail, as in `failing(cuLaunchKernel="OUT_OF_MEMORY")`."""
        self._library.simulatorSetFailures(_failure_plan(errors).encode())
        try:
            yield
        finally:
            self._library.simulatorSetFailures(b"")

    @contextlib.contextmanager
    def launching(self, mode):
        """Records launches and drops them: all with "drop", or with "run-or-drop" those that the
        simulator cannot run."""
        self.call("simulatorSetLaunches", mode.encode())
        try:
            yield
        finally:
            self.call("simulatorSetLaunches", b"run")

    def stream(self, index=0, blocking=True):
        with self.current(index):
            return self.get("cuStreamCreate", int(not blocking))

    @contextlib.contextmanager
    def capturing(self, stream, mode=0):
        """Captures a stream of the current GPU, and gives a function that replays its work."""
        graph = ctypes.c_uint64()
        self.call("cuStreamBeginCapture_v2", stream, mode)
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
        with self.current(index):
            address = self.get("cuMemAlloc_v2", len(data)) if data else 0
            if data:
                self.call("cuMemcpyHtoD_v2", address, data, len(data))
                self.call("cuStreamSynchronize", 0)
        return DeviceMemory(self, index, address, len(data))

    def free_later(self, address):
        """The garbage collector may run during a capture or a recording, so this calls nothing."""
        self._unused.append(address)


class DeviceMemory:
    def __init__(self, driver, index, address, size):
        self._driver, self._index, self.address, self._size = driver, index, address, size

    def __del__(self):
        if self.address:
            self._driver.free_later(self.address)

    def read(self):
        data = ctypes.create_string_buffer(self._size)
        if self._size:
            with self._driver.current(self._index):
                self._driver.call("cuCtxSynchronize")
                self._driver.call("cuMemcpyDtoH_v2", data, self.address, self._size)
        return data.raw


@functools.lru_cache(maxsize=None)
def open_driver():
    return Driver()
