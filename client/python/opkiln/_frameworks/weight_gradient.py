"""apex's fused_weight_gradient_mlp_cuda, which adds a linear layer's weight gradient in place."""

from __future__ import annotations

import torch
from torch import Tensor

# Whether a product of 16-bit matrices can be had in float32. torch has that only for CUDA.
_HAS_WIDE_PRODUCT = "dtype_out" in torch.ops.aten.addmm.overloads()


@torch.no_grad()
def wgrad_gemm_accum_fp32(x: Tensor, dy: Tensor, d_weight: Tensor) -> None:
    """d_weight += dy.T @ x, over all leading dimensions, without rounding the product first."""
    x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1]).t()
    is_widening = d_weight.dtype == torch.float32 and x.dtype == dy.dtype != torch.float32
    if is_widening and _has_wide_product(x):
        torch.addmm(d_weight, dy, x, out_dtype=torch.float32, out=d_weight)
    else:
        d_weight.addmm_(dy.to(d_weight.dtype), x.to(d_weight.dtype))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32


def _has_wide_product(x: Tensor) -> bool:
    if not (_HAS_WIDE_PRODUCT and x.is_cuda):
        return False
    return x.dtype == torch.float16 or (
        x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )
