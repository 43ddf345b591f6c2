"""The simulator's own tests use it directly, with images straight from NVRTC."""

import ctypes
import functools
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import toolchains
from support.devices import SimulatedGpu

SOURCE = Path(__file__).with_name("kernels.cu")


@functools.cache
def _compile(target, version="13.0"):
    library = toolchains.nvrtc(version)
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(library))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), bytes(SOURCE), 0, 0, 0)
    options = [f"-arch={target}".encode(), b"-std=c++14", b"-lineinfo"]
    if version != "11.8":
        options.append(b"--no-cache")  # From 12.9 on, its cache calls the driver.
    words = (ctypes.c_char_p * len(options))(*options)
    with ThreadPoolExecutor() as pool:  # NVRTC 11.8 leaves its thread in the C locale.
        assert pool.submit(nvrtc.nvrtcCompileProgram, program, len(options), words).result() == 0
    kind = "CUBIN" if target.startswith("sm") else "PTX"
    nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{kind}"](program, image)
    return image.raw


def _as_bytes(argument):
    if hasattr(argument, "memory"):
        return struct.pack("Q", argument.memory.address)
    if isinstance(argument, bytes):
        return argument
    return struct.pack("f" if isinstance(argument, float) else "q", argument)


def _extents(shape):
    return (shape, 1, 1) if isinstance(shape, int) else shape


class Kernel:
    def __init__(self, driver, image, symbol):
        self.driver = driver
        module = driver.get("cuModuleLoadData", image)
        self.handle = driver.get("cuModuleGetFunction", module, symbol.encode())

    def __call__(self, *arguments, grid=1, block=1, shared=0, stream=0):
        values = [_as_bytes(argument) for argument in arguments]
        addresses = (ctypes.c_char_p * (len(values) + 1))(*values)
        shape = *_extents(grid), *_extents(block), shared
        self.driver.call("cuLaunchKernel", self.handle, *shape, stream, addresses, 0)


@pytest.fixture(scope="session")
def image():
    """Compiles kernels.cu for a target, with the NVRTC of a CUDA version."""
    return _compile


@pytest.fixture
def gpu(driver):
    """GPU 0, whose context is current."""
    with driver.current(0):
        yield SimulatedGpu(driver)


@pytest.fixture
def kernel(gpu):
    """Loads a kernel of kernels.cu, or of the PTX that is given."""

    def load(symbol, target="sm_90", ptx=None):
        return Kernel(gpu.driver, ptx.encode() if ptx else _compile(target), symbol)

    return load
