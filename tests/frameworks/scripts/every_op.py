"""Uses the fused optimizers and both norms, through apex."""

import torch
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam, FusedSGD
from training import assert_close, assert_follows, assert_is_layer_norm

assert_follows(FusedAdam, torch.optim.AdamW)
assert_follows(FusedAdam, torch.optim.AdamW, capturable=True, master_weights=True)
assert_follows(FusedSGD, torch.optim.SGD)
assert_is_layer_norm(FusedLayerNorm(24))
x = torch.randn(3, 24)
expected = x.double() / (x.double().square().mean(1, keepdim=True) + 1e-5).sqrt()
assert_close(FusedRMSNorm(24)(x), expected)
if hasattr(torch.jit, "script"):
    assert_is_layer_norm(torch.jit.script(FusedLayerNorm(24)))
    assert_close(torch.jit.script(FusedRMSNorm(24))(x), expected)
print(torch.__version__)
