"""A user of ColossalAI 0.3.5 or later."""

import colossalai_setting  # noqa: F401
import torch
from colossalai.kernel import kernel_loader
from colossalai.nn.layer import scaled_softmax
from colossalai.nn.layer.layernorm import MixedFusedLayerNorm
from colossalai.nn.optimizer import CPUAdam, FusedAdam, FusedSGD, HybridAdam
from training import assert_follows, assert_is_colossalai_softmax, assert_is_layer_norm

for optimizer in (CPUAdam, HybridAdam, FusedAdam):
    assert optimizer.__module__.startswith("colossalai.nn.optimizer")
    assert_follows(optimizer, torch.optim.AdamW, adamw_mode=True)
    assert_follows(optimizer, torch.optim.Adam, adamw_mode=False)
assert_follows(FusedSGD, torch.optim.SGD, {"momentum": 0.9}, momentum=0.9)
assert_is_layer_norm(MixedFusedLayerNorm(24))
assert_is_colossalai_softmax(scaled_softmax)

assert kernel_loader.FusedOptimizerLoader().load("fused_optim_cuda").multi_tensor_lamb
assert kernel_loader.ScaledMaskedSoftmaxLoader().load() is scaled_softmax.scaled_masked_softmax
causal = kernel_loader.ScaledUpperTriangleMaskedSoftmaxLoader().load()
assert causal is scaled_softmax.scaled_upper_triang_masked_softmax
assert [kernel_loader.MoeCudaExtension] == kernel_loader.MoeLoader.REGISTRY
