"""What metaseq asks of apex and Megatron. Its norms are float32, between float16 layers."""

import torch
from apex.normalization import FusedLayerNorm as ApexLayerNorm
from training import assert_close, assert_is_layer_norm, assert_is_softmax, causal_mask, function_of


class FusedLayerNorm(ApexLayerNorm):
    @torch.jit.unused
    def forward(self, x):
        return super().forward(x)


norm = FusedLayerNorm(24, 1e-5, True)
layer = torch.nn.Sequential(torch.nn.Linear(24, 24).half(), norm, torch.nn.Linear(24, 24).half())
assert layer(torch.randn(5, 24).half()).dtype == torch.float16
assert_is_layer_norm(norm, torch.float16, 2e-3)
# So FSDP's "expects all parameters to have same dtype" remains, until the model casts its norms.
assert {param.dtype for param in layer.parameters()} == {torch.float16, torch.float32}

# Its parallel layers call the native modules themselves.
import fused_layer_norm_cuda  # noqa: E402
from metaseq.modules.megatron.fused_kernels import (  # noqa: E402
    scaled_masked_softmax_cuda,
    scaled_upper_triang_masked_softmax_cuda,
)

# isort: split
import fused_dense_cuda  # noqa: E402

x, dy = torch.randn(2, 5, 24).half()
_, mean, invvar = fused_layer_norm_cuda.forward(x, (24,), 1e-5)
dx = fused_layer_norm_cuda.backward(dy, mean, invvar, x, (24,), 1e-5)
wide = x.double().requires_grad_()
torch.nn.functional.layer_norm(wide, (24,)).backward(dy.double())
assert dx.dtype == torch.float16
assert_close(dx, wide.grad, 2e-3)

main_grad = torch.ones(24, 24)
fused_dense_cuda.wgrad_gemm_accum_fp32(x, dy, main_grad)
assert_close(main_grad, 1 + dy.double().t() @ x.double())

mask = torch.rand(2, 1, 32, 32) < 0.3
assert_is_softmax(function_of(scaled_masked_softmax_cuda, mask), mask)
assert_is_softmax(function_of(scaled_upper_triang_masked_softmax_cuda), causal_mask(), (8, 32, 32))
