"""apex's fused_layer_norm_cuda.

With `memory_efficient`, which callers older than September 2023 leave out, `saved` is the output.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor

from opkiln._frameworks.calls import check_shape
from opkiln.torch import _norm_kernels as kernels

Shape = Sequence[int]


def _run(kernel: Callable[..., Any], centered: bool, x: Tensor, shape: Shape, *rest: Any) -> Any:
    check_shape(x, shape)
    try:
        return [result for result in kernel(centered, x, *rest) if result is not None]
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


def _forward(
    centered: bool, x: Tensor, shape: Shape, gamma: Any, beta: Any, eps: float, like: Tensor
) -> list[Tensor]:
    arguments = gamma, beta, len(shape), float(eps), like.dtype
    return list(_run(kernels.forward, centered, x, shape, *arguments))


def _backward(
    centered: bool,
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Any,
    beta: Any,
    memory_efficient: bool,
) -> list[Tensor]:
    arguments = saved, mean, invvar, gamma, beta, len(shape), saved.dtype, bool(memory_efficient)
    return list(_run(kernels.backward, centered, dy, shape, *arguments))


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
    _eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(True, dy, mean, invvar, saved, shape, None, None, memory_efficient)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor,
    beta: Tensor,
    _eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(True, dy, mean, invvar, saved, shape, gamma, beta, memory_efficient)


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
    _eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(False, dy, None, invvar, saved, shape, None, None, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor,
    _eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(False, dy, None, invvar, saved, shape, gamma, None, memory_efficient)
