"""ColossalAI's fused optimizer module."""

from __future__ import annotations

from typing import Any

from opkiln._frameworks import amp_c
from opkiln._frameworks.calls import grad_multiplier

_APEX_ADAM_ARGUMENTS = 11

multi_tensor_l2norm = amp_c.multi_tensor_l2norm
multi_tensor_lamb = amp_c.multi_tensor_lamb
multi_tensor_scale = amp_c.multi_tensor_scale
multi_tensor_sgd = amp_c.multi_tensor_sgd


def multi_tensor_adam(*arguments: Any) -> None:
    """apex's arguments, and from 0.1.13 a divisor for the gradients."""
    (divisor,) = arguments[_APEX_ADAM_ARGUMENTS:] or (-1,)
    multiplier = grad_multiplier(divisor)
    amp_c.multi_tensor_adam(*arguments[:_APEX_ADAM_ARGUMENTS], grad_multiplier=multiplier)
