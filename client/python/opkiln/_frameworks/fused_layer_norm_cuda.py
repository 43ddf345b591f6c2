"""apex's fused_layer_norm_cuda.

A forward function takes (x, shape, *parameters, eps). A backward one takes (dy, mean, invvar,
saved, shape, *parameters, eps, memory_efficient), and RMSNorm's no mean. With `memory_efficient`,
which callers older than September 2023 leave out, `saved` is the output.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from opkiln.torch._norms.from_output import HeldInput
from opkiln.torch._norms.op import NORM
from opkiln.torch._rows.op import check_shape
from opkiln.torch._rows.routes import may_run_kernel
from opkiln.torch._support import is_capturing

# Whether any backward pass has worked from the output, or None before the first. A forward function
# is not told, so it must be ready for that until the job has shown otherwise.
_uses_output: bool | None = None


# Like the binary that they replace, these functions are not differentiable themselves.
@torch.no_grad()
def _forward(centered: bool, is_mixed: bool, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    gamma, beta = _padded(rest[:-1], None)
    dtype = (gamma if is_mixed else x).dtype
    options = centered, check_shape(x, shape), float(rest[-1]), dtype, x.dtype, 0.0, False
    tensors = x, None, gamma, beta
    y, invvar, *mean = NORM.passes_for(tensors).forward(options, tensors)
    is_at_risk = gamma is not None and x.requires_grad and _uses_output is not False
    if is_at_risk and may_run_kernel(tensors):
        # The caller saves this tensor whichever way it goes.
        vars(invvar)["_opkiln_held"] = HeldInput(options, x, gamma, beta), mean
    return [y, *mean, invvar]


@torch.no_grad()
def _backward(centered: bool, parameters: int, dy: Tensor, *arguments: Any) -> Any:
    global _uses_output
    mean = arguments[0] if centered else None
    invvar, saved, shape, *rest = arguments[centered:]
    gamma, beta = _padded(rest[:parameters], None)
    eps, from_output = _padded(rest[parameters:], False)
    options = centered, check_shape(dy, shape), float(eps), dy.dtype, saved.dtype, 0.0, False
    _uses_output = bool(_uses_output or from_output)
    x = None
    if from_output and hasattr(invvar, "_opkiln_held"):
        held, means = invvar._opkiln_held
        (saved, from_output, x), mean = held.choose(saved), means[0] if centered else None
    elif from_output and parameters and not _can_invert(options, gamma, beta, saved):
        raise RuntimeError(
            "a norm's weight is nearly zero, so its output does not determine the gradients, and"
            " the input was not kept; pass memory_efficient=False to this norm"
        )
    tensors = None, saved, gamma, beta, invvar, mean
    wanted = True, False, parameters > 0, parameters > 1
    dx, _, *others = NORM.gradients(options, dy, tensors, wanted, bool(from_output), x)
    return [dx, *others[:parameters]] if parameters else dx


def _padded(given: Sequence[Any], filler: Any) -> Sequence[Any]:
    return (*given, filler, filler)[:2]


def _can_invert(options: Any, gamma: Tensor, beta: Tensor | None, y: Tensor) -> bool:
    """A CUDA graph cannot wait for the answer, which its warm-up had."""
    if y.is_cuda and is_capturing():
        return True
    held = HeldInput(options, y, gamma, beta)
    held.wait()
    return bool(held.is_invertible)


forward = forward_affine = partial(_forward, True, False)
forward_affine_mixed_dtypes = partial(_forward, True, True)
backward, backward_affine = partial(_backward, True, 0), partial(_backward, True, 2)
rms_forward = rms_forward_affine = partial(_forward, False, False)
rms_forward_affine_mixed_dtypes = partial(_forward, False, True)
rms_backward, rms_backward_affine = partial(_backward, False, 0), partial(_backward, False, 1)
