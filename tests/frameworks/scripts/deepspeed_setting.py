"""Lets DeepSpeed run with no GPU, and with a torch newer than it supports.

None of this concerns its ops.
"""

import sys

import cpuinfo
import torch

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
torch.cuda.IntTensor = torch.IntTensor

# DeepSpeed asks this in every constructor, and each answer takes a second.
cpuinfo.get_cpu_info = lambda: {"arch": "X86_64", "flags": [], "vendor_id_raw": ""}

import deepspeed  # noqa: E402, F401

if accelerator := sys.modules.get("deepspeed.accelerator.cuda_accelerator"):
    accelerator.CUDA_Accelerator.IntTensor = torch.IntTensor
