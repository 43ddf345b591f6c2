"""Run under an old torch, whose flags name pybind11's ABI in quoted macros."""

import opkiln.torch
import torch

SOURCE = """
const char* build_abi() { return PYBIND11_BUILD_ABI; }
torch::Tensor twice(torch::Tensor x) { return x * 2; }
"""

module = opkiln.torch.load_inline("old", SOURCE, functions=["build_abi", "twice"])
assert module.build_abi() == torch._C._PYBIND11_BUILD_ABI
assert module.twice(torch.ones(2)).tolist() == [2, 2]
