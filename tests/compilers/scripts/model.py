"""Trains a small model for one step under torch.compile, on the CPU."""

import copy
import json
import time

import torch
from torch._dynamo.utils import counters

torch.manual_seed(0)
layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8)
model, x = torch.nn.Sequential(*layers), torch.randn(16, 32)
exact = copy.deepcopy(model).double()
exact(x.double()).square().sum().backward()
start = time.perf_counter()
torch.compile(model)(x).square().sum().backward()
seconds = time.perf_counter() - start
for ours, theirs in zip(model.parameters(), exact.parameters()):
    torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=1e-4, atol=1e-4)
report = {
    "seconds": seconds,
    "graph_hits": counters["inductor"]["fxgraph_cache_hit"],
    "autograd_hits": counters["aot_autograd"]["autograd_cache_hit"],
}
print(json.dumps(report))
