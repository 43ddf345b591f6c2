"""Older Megatron-LM builds its modules at the start, drops them, and later imports them by name."""

import importlib
import shutil
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension
from training import assert_is_softmax, causal_mask, function_of

# ColossalAI has Megatron's masked and causal softmax.
shutil.copytree(sys.argv[1], "csrc")


def build(name, stem):
    sources = [Path(f"csrc/{stem}.cpp"), f"csrc/{stem}_cuda.cu"]
    built = cpp_extension.load(name=name, sources=sources, extra_cflags=["-O3"])
    assert importlib.import_module(name) is built
    return built


def append(name, text):
    with open(f"csrc/{name}", "a") as file:
        file.write(text)


mask = torch.rand(2, 1, 32, 32) < 0.3
CAUSAL, MASKED = "scaled_upper_triang_masked_softmax", "scaled_masked_softmax"
append(f"{MASKED}.h", "\n\n// Copyright of a fork.\n/* It changes\nnothing else. */\n")
assert_is_softmax(function_of(build(f"{CAUSAL}_cuda", CAUSAL)), causal_mask(), (8, 32, 32))
assert_is_softmax(function_of(build(f"{MASKED}_cuda", MASKED), mask), mask)

# Anything else goes to the cache of extensions, as if nothing stood in front of it.
sys.modules["opkiln._jit.cpp_extension.loader"]._serve = lambda *_: "built"
assert build("scaled_softmax_cuda", MASKED) == "built"
assert build("fused_dense_cuda", "absent") == "built"
assert cpp_extension.load("my_softmax", f"csrc/{MASKED}.cpp") == "built"
append(f"{MASKED}.h", "#define EXTRA_DENOMINATOR 1\n")
assert build(f"{MASKED}_cuda", MASKED) == "built"
assert build(f"{CAUSAL}_cuda", CAUSAL) != "built"
