"""A user of ColossalAI 0.2.0 to 0.3.4, on a GPU machine whose toolkit is not torch's."""

import os
from unittest import mock

import colossalai_setting  # noqa: F401
import torch
import torch.utils.cpp_extension
from colossalai.kernel import LayerNorm
from colossalai.kernel.cuda_native import scaled_softmax
from colossalai.kernel.op_builder import CPUAdamBuilder, FusedOptimBuilder, LayerNormBuilder
from colossalai.nn.optimizer import CPUAdam, FusedAdam, HybridAdam
from training import assert_follows, assert_is_colossalai_softmax, assert_is_layer_norm

# torch ignores the variable where it finds no GPU.
torch.utils.cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"]
with mock.patch("torch.cuda.is_available", lambda: True):
    CPUAdamBuilder().load()
    FusedOptimBuilder().load()
    LayerNormBuilder().load()

for optimizer in (CPUAdam, HybridAdam, FusedAdam):
    assert optimizer.__module__.startswith("colossalai.nn.optimizer")
    assert_follows(optimizer, torch.optim.AdamW, adamw_mode=True)
    assert_follows(optimizer, torch.optim.Adam, adamw_mode=False)
assert_is_layer_norm(LayerNorm(24))
# The causal softmax of 0.2.0 imports a name that the release does not define.
if hasattr(scaled_softmax, "scaled_upper_triang_masked_softmax"):
    assert_is_colossalai_softmax(scaled_softmax)
