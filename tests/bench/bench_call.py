"""What a call from Python costs before the op does any work."""

import functools

import numpy as np
import opkiln.torch
import torch
from harness import interleave, report, timed

SOURCE = """
#include <opkiln/op.h>
extern "C" void scale(float* x, long n, float a) { for (long i = 0; i < n; ++i) x[i] *= a; }
extern "C" float first(const float* x) { return x[0]; }
extern "C" long count(opkiln::TensorList& tensors) { return tensors.size; }
"""


def compare(case, ours, peer, theirs, repeat, target=None):
    times = interleave({"ours": timed(ours, repeat), peer: timed(theirs, repeat)}, rounds=200)
    report(case, times["ours"], peer, times[peer], target)


def norm_calls():
    """Ours and torch's, as modules and as functions, on one short row."""
    x = torch.randn(1, 64)
    for name, function in (("LayerNorm", "layer_norm"), ("RMSNorm", "rms_norm")):
        modules = [getattr(home, name)(64) for home in (opkiln.torch, torch.nn)]
        yield name, [functools.partial(module, x) for module in modules]
        arguments = x, (64,), *modules[0].parameters()
        homes = opkiln.torch, torch.nn.functional
        yield function, [functools.partial(getattr(home, function), *arguments) for home in homes]


def main():
    # torch would start its threads for every tiny tensor.
    torch.set_num_threads(1)
    op = opkiln.load_op("call.cpp", source=SOURCE)
    x, array, many = torch.ones(4), np.ones(4, np.float32), [torch.ones(4) for _ in range(600)]
    for case, ours in {
        "write one tiny tensor": lambda: op.scale(x, 4, 1.0),
        "the same with keywords": lambda: op.scale(x, n=4, a=1.0),
        "read one tiny tensor": lambda: op.first(x),
    }.items():
        compare(case, ours, "torch.add", lambda: torch.add(x, x), 200, target=1)
    compare(
        "one tiny array",
        lambda: op.scale(array, 4, 1.0),
        "np.add",
        lambda: np.add(array, array),
        200,
    )
    compare(
        "a list of 600",
        lambda: op.count(many),
        "_foreach_zero_",
        lambda: torch._foreach_zero_(many),
        2,
    )
    with torch.no_grad():
        for name, (ours, theirs) in norm_calls():
            compare(f"a tiny {name}, no gradient", ours, "torch", theirs, 200, target=1)


main()
