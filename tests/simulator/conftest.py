"""The driver's own tests use it directly, with images straight from NVRTC."""

import ctypes
import functools
from pathlib import Path

import pytest
from support import toolchains
from support.devices import SimulatedGpu

SOURCE = Path(__file__).with_name("kernels.cu")
INCLUDE = Path(__file__).parents[2] / "kernels" / "include"


@functools.cache
def _compile(target, version="13.0"):
    library = toolchains.nvrtc(version)
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(library))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), bytes(SOURCE), 0, 0, 0)
    options = [f"-arch={target}".encode(), b"-I" + bytes(INCLUDE), b"-std=c++14"]
    if version != "11.8":
        options.append(b"--no-cache")  # From 12.9 on, its cache calls the driver.
    words = (ctypes.c_char_p * len(options))(*options)
    assert nvrtc.nvrtcCompileProgram(program, len(options), words) == 0
    kind = "CUBIN" if target.startswith("sm") else "PTX"
    nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{kind}"](program, image)
    return image.raw


@pytest.fixture(scope="session")
def image():
    """Compiles kernels.cu for a target, with the NVRTC of a CUDA version."""
    return _compile


@pytest.fixture
def gpu(driver):
    """GPU 0, whose context is current."""
    with driver.current(0):
        yield SimulatedGpu(driver)
