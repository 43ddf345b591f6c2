"""Lets ColossalAI be imported with a Python and a torch newer than it supports, and with no GPU.

None of this concerns its ops: without opkiln they fail as they do on a supported stack.
"""

import dataclasses

import torch

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function


def _get_field(owner, name, *rest, original=dataclasses._get_field):
    # From Python 3.11 a default must be hashable.
    kind = type(getattr(owner, name, None))
    if kind.__name__ == "_DistSpec":
        kind.__hash__ = object.__hash__
    return original(owner, name, *rest)


dataclasses._get_field = _get_field
torch.cuda.IntTensor = torch.IntTensor
