"""What NVRTC says about the code that it makes for a built-in op's kernels."""

import ctypes
import re
from pathlib import Path

import tomllib

from support import toolchains

KERNELS = Path(__file__).resolve().parents[2] / "kernels"
BUILT_INS = {path.parent.name: path.parent for path in KERNELS.glob("*/*/op.toml")}


def include_dirs(op):
    return [BUILT_INS[op], BUILT_INS[op].parent, KERNELS / "common", KERNELS / "include"]


def _expand(pattern):
    group = re.search(r"\{([^{}]*)\}", pattern)
    if not group:
        return [pattern.replace(" ", "")]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [name for choice in group[1].split(",") for name in _expand(before + choice + after)]


def variants(op):
    patterns = tomllib.loads((BUILT_INS[op] / "op.toml").read_text())["variants"]
    return [name for pattern in patterns for name in _expand(pattern)]


def _text(nvrtc, program, what):
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, text)
    return text.value.decode()


def compile_variant(op, variant, arch="sm_90"):
    """Returns the PTX, and the bytes of local memory that ptxas gave to spills and arrays."""
    library = toolchains.nvrtc("13.0")
    ctypes.CDLL(next(library.parent.glob("libnvrtc-builtins.so.*")))
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    source = (BUILT_INS[op] / "kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    nvrtc.nvrtcAddNameExpression(program, variant.encode())
    options = [f"-arch={arch}", "-std=c++14", "--no-cache", "--ptxas-options=-v"]
    options += [f"-I{folder}" for folder in include_dirs(op)]
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failed = nvrtc.nvrtcCompileProgram(program, len(words), words)
    log, ptx = _text(nvrtc, program, "ProgramLog"), _text(nvrtc, program, "PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log
    return ptx, max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)))
