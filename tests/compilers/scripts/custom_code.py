"""Edits code that torch's keys leave out, and compiles it again with an empty Inductor folder.

Nothing here needs a C++ kernel.
"""

import json

import torch
from torch._dynamo.utils import counters
from torch._inductor import lowering
from torch._inductor.utils import fresh_cache
from torch.testing._internal.two_tensor import TwoTensor

GRID = torch.arange(6.0).reshape(2, 3)


def compile_anew(function, *inputs):
    """The result, after a backward pass if it has one, and whether each cache had a hit."""
    torch._dynamo.reset()
    counters.clear()
    with fresh_cache():
        result = torch.compile(function, fullgraph=True)(*inputs)
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    hits = counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]
    return result, *map(bool, hits)


def define(layout=torch.Tensor.contiguous, repeats=1):
    @torch.library.custom_op("user::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return layout(x * 3)

    triple.register_fake(lambda x: layout(torch.empty_like(x)))
    triple.register_autograd(lambda _, dy: triple(dy) if repeats == 1 else triple(triple(dy)))
    return triple


def gradient(repeats):
    triple, x = define(repeats=repeats), GRID.clone().requires_grad_()
    compile_anew(lambda x: triple(x), x)
    return x.grad.unique().item()


def graph_hit(**options):
    triple = define(**options)
    result, has_hit, _ = compile_anew(lambda x: triple(x) @ x.t(), GRID)
    assert torch.equal(result, 3 * GRID @ GRID.t())
    return has_hit


def autograd_hits(x):
    return [compile_anew(lambda x: x @ x.t(), x)[2] for _ in range(2)]


report = {
    "gradients": [gradient(2), gradient(1)],
    "fakes": [graph_hit(), graph_hit(), graph_hit(layout=lambda x: x.t().contiguous().t())],
    "plain": autograd_hits(GRID),
    "subclass": autograd_hits(TwoTensor(GRID, GRID.clone())),
}
op = torch.ops.user.triple.default
lowering.user_lowerings[op] = lowering.fallback_handler(op)
triple = lambda x: op(x) @ x.t()  # noqa: E731
report["lowered"] = [compile_anew(triple, GRID[:1])[1] for _ in range(2)]
print(json.dumps(report))
