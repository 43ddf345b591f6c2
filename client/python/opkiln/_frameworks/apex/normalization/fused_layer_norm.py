"""apex's norms. The output has the input's dtype, or the weight's in the mixed variants."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, List, Optional

import torch
from torch import Tensor

from opkiln.torch._norm import Shape, _NormModule, as_tuple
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
    is_mixed: bool,
    input: Tensor,
    weight: Any,
    bias: Any,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    # Unlike torch's norms, apex's round their operands to the dtype of autocast.
    operands: List[Any] = [
        it.to(_autocast_dtype()) if it is not None and is_autocast(it) else it
        for it in (input, weight, bias)
    ]
    input, weight, bias = operands
    shape, dtype = as_tuple(normalized_shape), (weight if is_mixed else input).dtype
    y: Tensor = normalize(centered, input, shape, weight, bias, eps, dtype, memory_efficient)
    return y


def is_autocast(x: Tensor) -> bool:
    # For a tensor that torch.fx is tracing, is_cuda is no bool.
    return x.is_cuda is True and torch.is_autocast_enabled() and x.dtype is not torch.float64


def _autocast_dtype() -> torch.dtype:
    modern = hasattr(torch, "get_autocast_dtype")
    return torch.get_autocast_dtype("cuda") if modern else torch.get_autocast_gpu_dtype()


def _with_weight(is_mixed: bool, input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Tensor:
    return _normalize(False, is_mixed, input, weight, None, *rest, **named)


def _without_parameters(centered: bool, input: Tensor, *rest: Any, **named: Any) -> Tensor:
    return _normalize(centered, False, input, None, None, *rest, **named)


fused_layer_norm = partial(_without_parameters, True)
fused_layer_norm_affine = partial(_normalize, True, False)
mixed_dtype_fused_layer_norm_affine = partial(_normalize, True, True)
fused_rms_norm = partial(_without_parameters, False)
fused_rms_norm_affine = partial(_with_weight, False)
mixed_dtype_fused_rms_norm_affine = partial(_with_weight, True)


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

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        shape = torch.Size(as_tuple(normalized_shape))
        super().__init__(shape, eps, elementwise_affine, memory_efficient, weight_offset=0.0)
        if isinstance(self, FusedLayerNorm):
            bias = torch.nn.Parameter(torch.zeros(shape)) if elementwise_affine else None
            self.register_parameter("bias", bias)


class FusedLayerNorm(_ApexNorm):
    def forward(self, input: Tensor) -> Tensor:
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.nn.functional.layer_norm(input, shape, weight, bias, self.eps)
        else:
            options = shape, self.eps, self.memory_efficient
            return _normalize(True, isinstance(self, _MixedNorm), input, weight, bias, *options)


class FusedRMSNorm(_ApexNorm):
    def forward(self, input: Tensor) -> Tensor:
        shape, weight = self.normalized_shape, self.weight
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return manual_rms_norm(input, shape, weight, self.eps)
        else:
            # As T5's own norm, which this replaces: float16 T5 gives it float32 activations.
            is_mixed = weight is not None
            return _with_weight(is_mixed, input, weight, shape, self.eps, self.memory_efficient)


class _MixedNorm(_ApexNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        if "elementwise_affine" in kwargs:
            warnings.warn("a mixed norm takes no elementwise_affine argument", stacklevel=2)
        if not kwargs.get("elementwise_affine", True):
            raise RuntimeError("a mixed norm takes its dtype from its weight, so it must have one")
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(_MixedNorm, FusedLayerNorm):
    pass


class MixedFusedRMSNorm(_MixedNorm, FusedRMSNorm):
    pass
