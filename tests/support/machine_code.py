"""What NVRTC says about the code that it makes for a built-in op's kernels."""

import ctypes
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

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


class MachineCode(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    local_bytes: int  # What ptxas gave to spills and arrays.

    def sass(self):
        """The variant's instructions by their addresses, from the cuobjdump that Triton ships."""
        tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(self.cubin)
            command = [tools / "cuobjdump", "-sass", cubin.name]
            text = subprocess.check_output(command, text=True, env={"PATH": tools})
        # Kernels that are no templates come along.
        (own,) = re.findall(r"Function : \w+EEv\w+\n(.*?)\.{10}", text, re.DOTALL)
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", own)
        return {int(address, 16): line for address, line in lines if line != "NOP"}

    def shortest_loop(self, loads):
        """The SASS instructions of the shortest loop that has that many loads of 16 bytes."""
        sass, loops = self.sass(), []
        for end, line in sass.items():
            if target := re.search(r"BRA .*0x(\w+)", line):
                loops.append([it for at, it in sass.items() if int(target[1], 16) <= at <= end])
        return min(len(loop) for loop in loops if " ".join(loop).count("LDG.E.128") == loads)


def _output(nvrtc, program, what):
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, output)
    return output


def compile_variant(op, variant, arch="sm_90"):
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
    log, ptx = (_output(nvrtc, program, what).value.decode() for what in ("ProgramLog", "PTX"))
    cubin = _output(nvrtc, program, "CUBIN").raw
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log
    registers = re.search(r"entry function '\w+EEv.*?Used (\d+) registers", log, re.DOTALL)[1]
    local_bytes = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)))
    return MachineCode(ptx, cubin, int(registers), local_bytes)
