"""As in metaseq, only apex's norm takes part in float16 training."""

import torch
from training import assert_close, assert_is_layer_norm

try:
    from apex.normalization import FusedLayerNorm as ApexLayerNorm

    class FusedLayerNorm(ApexLayerNorm):
        @torch.jit.unused
        def forward(self, x):
            return super().forward(x)

    norm = FusedLayerNorm(24, 1e-5, True).half()
except ImportError:
    norm = torch.nn.LayerNorm(24)

layer = torch.nn.Sequential(torch.nn.Linear(24, 24).half(), norm)
dtypes = {param.dtype for param in layer.parameters()}
assert dtypes == {torch.float16}, "expects all parameters to have same dtype"
assert_is_layer_norm(norm, torch.float16, 2e-3)
assert_is_layer_norm(norm, torch.float32, 2e-3)

# Its sequence-parallel layer calls the native module itself.
import fused_layer_norm_cuda  # noqa: E402

x, dy = torch.randn(2, 5, 24).half()
_, mean, invvar = fused_layer_norm_cuda.forward(x, (24,), 1e-5)
dx = fused_layer_norm_cuda.backward(dy, mean, invvar, x, (24,), 1e-5)
wide = x.double().requires_grad_()
torch.nn.functional.layer_norm(wide, (24,)).backward(dy.double())
assert dx.dtype == torch.float16
assert_close(dx, wide.grad, 2e-3)
