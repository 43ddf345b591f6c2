"""LayerNorm and RMSNorm, with the arguments and state of torch's."""

import numbers
from typing import Any, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor
from torch.fx import Proxy

from opkiln.torch._norms.autocast import may_autocast, result_dtype
from opkiln.torch._norms.op import normalize

from ._fused_norm import default_eps, normalize_fused

Shape = Union[int, Sequence[int]]

_SIZES = numbers.Integral, getattr(torch, "SymInt", int)


def as_tuple(shape: Any) -> Tuple[int, ...]:
    """A shape that torch.fx is tracing stays as it is."""
    if isinstance(shape, (tuple, Proxy)):
        return shape  # type: ignore[return-value]
    return (shape,) if isinstance(shape, _SIZES) else tuple(shape)  # type: ignore[return-value]


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Optional[Tensor] = None,
    bias: Optional[Tensor] = None,
    eps: float = 1e-5,
    *,
    memory_efficient: bool = False,
    residual: Optional[Tensor] = None,
    weight_offset: float = 0.0,
    scale: Optional[Tensor] = None,
    shift: Optional[Tensor] = None,
) -> Any:
    """As `torch.nn.functional.layer_norm`, for any mix of floating-point dtypes.

    With `memory_efficient`, the backward pass works from the output, so the input can be freed.

    The other keywords join the same pass. With `residual`, it normalises `input + residual`, and
    returns `(y, input + residual)`. `weight_offset` is added to the weight. `scale` and `shift`
    have a row for each sample, and make the result `y * (1 + scale) + shift`.
    """
    shape = as_tuple(normalized_shape)
    dtype = result_dtype("layer_norm", input, weight) if may_autocast() else None
    if weight_offset or not (residual is None and scale is None and shift is None):
        more = residual, weight_offset, scale, shift
        return normalize_fused(True, input, shape, weight, bias, eps, dtype, *more)
    return normalize(True, input, shape, weight, bias, eps, dtype, memory_efficient)


def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Optional[Tensor] = None,
    eps: Optional[float] = None,
    *,
    memory_efficient: bool = False,
    residual: Optional[Tensor] = None,
    weight_offset: float = 0.0,
    scale: Optional[Tensor] = None,
    shift: Optional[Tensor] = None,
) -> Any:
    """As `torch.nn.functional.rms_norm`, for any mix of floating-point dtypes.

    `eps` defaults to the machine epsilon of float32, or of float64 for such an input. The
    keywords are those of `layer_norm`.
    """
    eps = default_eps(input) if eps is None else eps
    shape = as_tuple(normalized_shape)
    dtype = result_dtype("rms_norm", input, weight) if may_autocast() else None
    if weight_offset or not (residual is None and scale is None and shift is None):
        more = residual, weight_offset, scale, shift
        return normalize_fused(False, input, shape, weight, None, eps, dtype, *more)
    return normalize(False, input, shape, weight, None, eps, dtype, memory_efficient)


class _NormModule(torch.nn.Module):
    """The subclasses also derive from torch's modules, for code that finds norms by their type.

    They skip those modules' constructors, which differ between versions of torch.
    """

    # For a module that an earlier release pickled, or that swap_norms converts.
    memory_efficient = False
    weight_offset = 0.0

    def __init__(
        self,
        shape: Shape,
        eps: Any,
        affine: bool,
        memory_efficient: bool,
        weight_offset: float,
        **placement: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.normalized_shape = as_tuple(shape)
        self.eps = eps
        self.elementwise_affine = affine
        self.memory_efficient = memory_efficient
        self.weight_offset = weight_offset
        weight = torch.ones(self.normalized_shape, **placement) - weight_offset
        self.register_parameter("weight", torch.nn.Parameter(weight) if affine else None)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            torch.nn.init.constant_(parameter, 0 if name == "bias" else 1 - self.weight_offset)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps},"
            f" elementwise_affine={self.elementwise_affine},"
            f" memory_efficient={self.memory_efficient}"
        ) + (f", weight_offset={self.weight_offset}" if self.weight_offset else "")


class LayerNorm(_NormModule, torch.nn.LayerNorm):
    """A `torch.nn.LayerNorm` that runs `opkiln.torch.layer_norm`."""

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
        *,
        memory_efficient: bool = False,
        weight_offset: float = 0.0,
    ) -> None:
        options = eps, elementwise_affine, memory_efficient, weight_offset
        super().__init__(normalized_shape, *options, device=device, dtype=dtype)
        has_bias = elementwise_affine and bias
        zeros = torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None
        self.register_parameter("bias", zeros)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Optional[Tensor] = None,
        scale: Optional[Tensor] = None,
        shift: Optional[Tensor] = None,
    ) -> Any:
        return layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            memory_efficient=self.memory_efficient,
            residual=residual,
            weight_offset=self.weight_offset,
            scale=scale,
            shift=shift,
        )


_TorchRMSNorm: Any = getattr(torch.nn, "RMSNorm", torch.nn.Module)


class RMSNorm(_NormModule, _TorchRMSNorm):  # type: ignore[misc]
    """A `torch.nn.RMSNorm` that runs `opkiln.torch.rms_norm`."""

    weight: Optional[Tensor]

    def __init__(
        self,
        normalized_shape: Shape,
        eps: Optional[float] = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
        *,
        memory_efficient: bool = False,
        weight_offset: float = 0.0,
    ) -> None:
        options = eps, elementwise_affine, memory_efficient, weight_offset
        super().__init__(normalized_shape, *options, device=device, dtype=dtype)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Optional[Tensor] = None,
        scale: Optional[Tensor] = None,
        shift: Optional[Tensor] = None,
    ) -> Any:
        return rms_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.eps,
            memory_efficient=self.memory_efficient,
            residual=residual,
            weight_offset=self.weight_offset,
            scale=scale,
            shift=shift,
        )
