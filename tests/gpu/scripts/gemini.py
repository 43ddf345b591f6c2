"""Trains in float16 under ColossalAI's Gemini. The argument is the share of Adam on the CPU."""

import contextlib
import sys

import judge
import torch

# This concerns only the import: the release predates this torch.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

from colossalai.accelerator import get_accelerator
from colossalai.nn.optimizer import HybridAdam
from colossalai.zero import GeminiDDP, GeminiOptimizer

if judge.DEVICE == "cpu":
    # Gemini is meant for GPUs. These let the script be rehearsed without one.
    get_accelerator()._name = "cuda"
    get_accelerator().device_count = lambda: 1
    get_accelerator().stream = lambda _: contextlib.nullcontext()
judge.join_alone()
model = judge.make_model()
adam = HybridAdam(model.parameters(), **judge.OPTIONS)
assert type(adam.cpu_adam_op).__module__.startswith("opkiln.")
if judge.DEVICE == "cuda":
    assert adam.gpu_adam_op.__module__.startswith("opkiln.")
model = GeminiDDP(
    model,
    # Two chunks. Gemini can shard them, and so offload them, only from a GPU.
    chunk_config_dict={1: {"chunk_size": 8192, "keep_gathered": judge.DEVICE == "cpu"}},
    offload_optim_frac=float(sys.argv[1]),
    enable_async_reduce=False,
)
# No step overflows at this scale, so none is skipped, and the ops have to divide by it.
optimizer = GeminiOptimizer(adam, model, initial_scale=128)


def update(loss):
    optimizer.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


judge.assert_losses_are_torchs(judge.train(model, torch.float16, update), 5e-3)
torch.distributed.destroy_process_group()
