"""apex's fused_layer_norm_cuda.

With `memory_efficient`, which callers older than September 2023 leave out, `saved` is the output.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms.op import NORM
from opkiln.torch._rows.op import check_shape

Shape = Sequence[int]


# Like the binary that they replace, these functions are not differentiable themselves.
@torch.no_grad()
def _forward(
    centered: bool, x: Tensor, shape: Shape, gamma: Any, beta: Any, eps: float, like: Tensor
) -> list[Tensor]:
    arguments = centered, x, gamma, beta, check_shape(x, shape), float(eps), like.dtype
    y, invvar, *mean = NORM.passes_for(x, gamma, beta).forward(*arguments)
    return [y, *mean, invvar]


@torch.no_grad()
def _backward(
    centered: bool,
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Any,
    beta: Any,
    eps: float,
    memory_efficient: bool,
) -> list[Tensor]:
    tensors = saved, gamma, beta, invvar, mean
    options = centered, check_shape(dy, shape), float(eps), dy.dtype
    input_dtype = saved.dtype if memory_efficient else None
    passes = NORM.passes_for(dy, *tensors)
    gradients = passes.backward(dy, tensors, [True] * 3, *options, input_dtype)
    return [gradient for gradient in gradients if gradient is not None]


def forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(True, x, shape, None, None, eps, like=x)


def forward_affine(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    return _forward(True, x, shape, gamma, beta, eps, like=x)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    return _forward(True, x, shape, gamma, beta, eps, like=gamma)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(True, dy, mean, invvar, saved, shape, None, None, eps, memory_efficient)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(True, dy, mean, invvar, saved, shape, gamma, beta, eps, memory_efficient)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(False, x, shape, None, None, eps, like=x)


def rms_forward_affine(x: Tensor, shape: Shape, gamma: Tensor, eps: float) -> list[Tensor]:
    return _forward(False, x, shape, gamma, None, eps, like=x)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, eps: float
) -> list[Tensor]:
    return _forward(False, x, shape, gamma, None, eps, like=gamma)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(False, dy, None, invvar, saved, shape, None, None, eps, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(False, dy, None, invvar, saved, shape, gamma, None, eps, memory_efficient)
