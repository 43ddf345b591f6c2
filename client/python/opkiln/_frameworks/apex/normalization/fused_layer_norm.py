"""apex's norms. The output has the input's dtype, or the weight's in the mixed variants."""

import warnings
from typing import TYPE_CHECKING, Any, List, Optional

import torch
from torch import Tensor

from opkiln.torch._norm import Shape, _NormModule, as_tuple, is_autocast
from opkiln.torch._norms.op import normalize

from ._functions import (  # noqa: F401
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)


def _normalize(
    centered: bool,
    x: Tensor,
    shape: Shape,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    like: Tensor,
    memory_efficient: bool,
) -> Tensor:
    # Unlike torch's norms, apex's round their operands to the dtype of autocast.
    dtype = _autocast_dtype() if is_autocast(like) else like.dtype
    operands: List[Any] = [
        it.to(_autocast_dtype()) if it is not None and is_autocast(it) else it
        for it in (x, weight, bias)
    ]
    x, weight, bias = operands
    return normalize(centered, x, as_tuple(shape), weight, bias, eps, dtype, memory_efficient)


def _autocast_dtype() -> torch.dtype:
    modern = hasattr(torch, "get_autocast_dtype")
    return torch.get_autocast_dtype("cuda") if modern else torch.get_autocast_gpu_dtype()


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _normalize(True, input, normalized_shape, weight, bias, eps, input, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _normalize(True, input, normalized_shape, weight, bias, eps, weight, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(True, input, normalized_shape, None, None, eps, input, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _normalize(False, input, normalized_shape, weight, None, eps, input, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _normalize(False, input, normalized_shape, weight, None, eps, weight, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _normalize(False, input, normalized_shape, None, None, eps, input, memory_efficient)


def manual_rms_norm(
    input: Tensor, normalized_shape: List[int], weight: Optional[Tensor], eps: float
) -> Tensor:
    axes = [-1 - axis for axis in range(len(normalized_shape))]
    y = input * torch.rsqrt(input.float().square().mean(axes, keepdim=True) + eps)
    return y.to(input.dtype) if weight is None else (weight * y).to(weight.dtype)


class _ApexNorm(_NormModule):
    # TorchScript would believe these, so only the type checker sees them.
    if TYPE_CHECKING:
        weight: Any
        bias: Any
        normalized_shape: Any


class FusedLayerNorm(_ApexNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        shape = torch.Size(as_tuple(normalized_shape))
        super().__init__(shape, eps, elementwise_affine, memory_efficient, weight_offset=0.0)
        bias = torch.nn.Parameter(torch.zeros(shape)) if elementwise_affine else None
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.nn.functional.layer_norm(input, shape, weight, bias, self.eps)
        else:
            like = weight if isinstance(self, MixedFusedLayerNorm) else input
            return _normalize(
                True, input, shape, weight, bias, self.eps, like, self.memory_efficient
            )


class FusedRMSNorm(_ApexNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        shape = torch.Size(as_tuple(normalized_shape))
        super().__init__(shape, eps, elementwise_affine, memory_efficient, weight_offset=0.0)

    def forward(self, input: Tensor) -> Tensor:
        shape, weight = self.normalized_shape, self.weight
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return manual_rms_norm(input, shape, weight, self.eps)
        else:
            # As T5's own norm, which this replaces: float16 T5 gives it float32 activations.
            like = input if weight is None else weight
            return _normalize(
                False, input, shape, weight, None, self.eps, like, self.memory_efficient
            )


def _require_affine(options: Any) -> None:
    if "elementwise_affine" in options:
        warnings.warn("a mixed norm takes no elementwise_affine argument", stacklevel=3)
        if not options["elementwise_affine"]:
            raise RuntimeError("a mixed norm takes its dtype from its weight, so it must have one")


class MixedFusedLayerNorm(FusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        _require_affine(kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedRMSNorm(FusedRMSNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        _require_affine(kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)
