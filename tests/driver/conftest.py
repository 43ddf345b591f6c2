"""The driver's own tests use it directly, with images straight from NVRTC."""

import ctypes
import functools
import sysconfig
from pathlib import Path

import pytest
from support.devices import SimulatedGpu

SOURCE = Path(__file__).with_name("kernels.cu")
INCLUDE = Path(__file__).parents[2] / "kernels" / "include"


@functools.cache
def _compile(target, folder, source):
    folder = folder or Path(sysconfig.get_path("purelib"))
    (library,) = folder.glob("nvidia/*/lib/libnvrtc.so.*")
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(library))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), bytes(source), 0, 0, 0)
    options = [f"-arch={target}".encode(), b"-I" + bytes(INCLUDE), b"-std=c++14"]
    if library.name != "libnvrtc.so.11.2":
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
    """Compiles with the NVRTC wheel in `folder`, by default torch's."""
    return lambda target, folder=None, source=SOURCE: _compile(target, folder, source)


@pytest.fixture
def gpu(driver):
    """GPU 0, whose context is current."""
    driver.add_source(SOURCE)
    with driver.current(0):
        yield SimulatedGpu(driver)
