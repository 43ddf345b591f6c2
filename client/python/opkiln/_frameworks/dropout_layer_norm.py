"""flash-attn's dropout_layer_norm. Every tensor of rows is a matrix.

The residual and the norm take one pass. Dropout, the scales, the subsets and a second branch go
through torch's operations first. A subset gives each row's number from 1 in a shorter matrix, or 0.
"""

from __future__ import annotations

from typing import Any, Optional

import torch
from torch import Tensor

from opkiln.torch._norms import kernels
from opkiln.torch._norms.op import NORM

Maybe = Optional[Tensor]


def _norm(
    x: Tensor, residual: Maybe, gamma: Tensor, beta: Maybe, eps: float, is_rms: bool, like: Tensor
) -> tuple[Tensor, Maybe, Tensor, Tensor]:
    """Returns z, the sum with any residual, mu and rsigma."""
    options = not is_rms, 1, float(eps), like.dtype, x.dtype, 0.0, False
    tensors = x, residual, gamma, beta
    z, *rest = NORM.passes_for(tensors).forward(options, tensors)
    total = None if residual is None else rest.pop(0)
    return z, total, torch.zeros_like(rest[0]) if is_rms else rest[1], rest[0]


def _norm_gradients(
    dz: Tensor,
    dx: Maybe,
    x: Tensor,
    statistics: Any,
    gamma: Tensor,
    is_rms: bool,
    dtype: Any,
    for_residual: bool,
) -> Any:
    """The input's in `dtype`, the same in x's dtype if `for_residual`, then gamma's and beta's."""
    mu, rsigma = statistics
    saved = dx, x, gamma, gamma, rsigma, *([] if is_rms else [mu])
    is_second = for_residual and dtype is not x.dtype
    # The caller passes no eps, and only the kernels can do without it.
    options = not is_rms, 1, None, dz.dtype, dtype, 0.0, False
    first, second, *rest = kernels.backward(options, dz, saved, [True, is_second, True, True])
    return first, second if is_second else first if for_residual else None, *rest


def _sum_dtype(x0: Tensor, residual: Maybe, in_fp32: bool) -> torch.dtype:
    return residual.dtype if residual is not None else torch.float32 if in_fp32 else x0.dtype


def _spread(short: Tensor, subset: Tensor) -> Tensor:
    return torch.cat([short.new_zeros(1, short.shape[1]), short])[subset.long()]


def _gathered(whole: Tensor, subset: Tensor, rows: int) -> Tensor:
    return whole.new_zeros(rows + 1, whole.shape[1]).index_copy_(0, subset.long(), whole)[1:]


def _new_mask(x: Tensor, p: float, generator: Any) -> Maybe:
    if p == 0:
        return None
    return torch.empty_like(x, dtype=torch.uint8).bernoulli_(1 - p, generator=generator)


def _dropped(x: Tensor, mask: Maybe, p: float) -> Tensor:
    return x.float() if mask is None else x.float().masked_fill(mask == 0, 0) / (1 - p)


def _scaled(x: Tensor, *factors: Maybe) -> Tensor:
    for factor in factors:
        x = x if factor is None else x * factor
    return x


def _column(rowscale: Maybe) -> Maybe:
    return None if rowscale is None else rowscale.unsqueeze(1)


@torch.no_grad()
def dropout_add_ln_fwd(
    x0: Tensor,
    residual: Maybe,
    gamma: Tensor,
    beta: Maybe,
    rowscale: Maybe,
    colscale: Maybe,
    x0_subset: Maybe,
    z_subset: Maybe,
    dropout_p: float,
    epsilon: float,
    rowscale_const: float,
    z_numrows: int,
    generator: Any,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> list[Maybe]:
    dtype = _sum_dtype(x0, residual, residual_in_fp32)
    dmask = _new_mask(x0, dropout_p, generator)
    x: Maybe = None
    is_plain = dmask is None and rowscale is None and colscale is None and x0_subset is None
    if is_plain and (residual is not None or dtype is x0.dtype):
        z, x, mu, rsigma = _norm(x0, residual, gamma, beta, epsilon, is_rms_norm, x0)
    else:
        x = _scaled(_dropped(x0, dmask, dropout_p), _column(rowscale), colscale)
        x = x if x0_subset is None else _spread(x * rowscale_const, x0_subset)
        x = (x if residual is None else x + residual).to(dtype)
        z, _, mu, rsigma = _norm(x, None, gamma, beta, epsilon, is_rms_norm, x0)
    return [z if z_subset is None else _gathered(z, z_subset, z_numrows), x, dmask, mu, rsigma]


@torch.no_grad()
def dropout_add_ln_bwd(
    dz: Tensor,
    dx: Maybe,
    x: Tensor,
    x0: Maybe,
    dmask: Maybe,
    mu: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    rowscale: Maybe,
    colscale: Maybe,
    x0_subset: Maybe,
    z_subset: Maybe,
    dropout_p: float,
    rowscale_const: float,
    x0_numrows: int,
    has_residual: bool,
    is_rms_norm: bool = False,
) -> list[Maybe]:
    dz = dz if z_subset is None else _spread(dz, z_subset)
    is_plain = dmask is None and rowscale is None and colscale is None and x0_subset is None
    dx0, dresidual, dgamma, dbeta = _norm_gradients(
        dz,
        dx,
        x,
        (mu, rsigma),
        gamma,
        is_rms_norm,
        dz.dtype if is_plain else torch.float32,
        has_residual,
    )
    of_colscale: list[Maybe] = []
    if not is_plain:
        dx0 = dx0 if x0_subset is None else _gathered(dx0, x0_subset, x0_numrows) * rowscale_const
        dx0 = _scaled(_dropped(dx0, dmask, dropout_p), _column(rowscale))
        if colscale is not None:
            if x0 is None:
                raise RuntimeError("the gradient of colscale needs x0")
            of_colscale = [(dx0 * x0).sum(0).to(colscale.dtype), None]
        dx0 = _scaled(dx0, colscale).to(dz.dtype)
    # The Nones stand for partial sums, which callers drop.
    return [dx0, dresidual, dgamma, dbeta, None, None, *of_colscale]


@torch.no_grad()
def dropout_add_ln_parallel_residual_fwd(
    x0: Tensor,
    x1: Maybe,
    residual: Maybe,
    gamma0: Tensor,
    beta0: Maybe,
    gamma1: Maybe,
    beta1: Maybe,
    dropout_p: float,
    epsilon: float,
    generator: Any,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> list[Maybe]:
    dmask0 = _new_mask(x0, dropout_p, generator)
    dmask1 = None if x1 is None else _new_mask(x1, dropout_p, generator)
    x = _dropped(x0, dmask0, dropout_p)
    x = x if x1 is None else x + _dropped(x1, dmask1, dropout_p)
    x = (x if residual is None else x + residual).to(_sum_dtype(x0, residual, residual_in_fp32))
    z0, _, mu, rsigma = _norm(x, None, gamma0, beta0, epsilon, is_rms_norm, x0)
    z1 = None if gamma1 is None else _norm(x, None, gamma1, beta1, epsilon, is_rms_norm, x0)[0]
    return [z0, z1, None if x is x0 else x, dmask0, dmask1, mu, rsigma]


@torch.no_grad()
def dropout_add_ln_parallel_residual_bwd(
    dz0: Tensor,
    dz1: Maybe,
    dx: Maybe,
    x: Tensor,
    dmask0: Maybe,
    dmask1: Maybe,
    mu: Tensor,
    rsigma: Tensor,
    gamma0: Tensor,
    gamma1: Maybe,
    dropout_p: float,
    has_x1: bool,
    has_residual: bool,
    is_rms_norm: bool = False,
) -> list[Maybe]:
    options = is_rms_norm, torch.float32, False
    total, _, *first = _norm_gradients(dz0, dx, x, (mu, rsigma), gamma0, *options)
    second = [None, None]
    if gamma1 is not None and dz1 is not None:
        total, _, *second = _norm_gradients(dz1, total, x, (mu, rsigma), gamma1, *options)
    dx0 = _dropped(total, dmask0, dropout_p).to(dz0.dtype)
    dx1 = _dropped(total, dmask1, dropout_p).to(dz0.dtype) if has_x1 else None
    return [dx0, dx1, total.to(x.dtype) if has_residual else None, *first, *second, *[None] * 4]
