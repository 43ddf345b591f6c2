"""Turns a model's norms into opkiln's. Each module stays the same object, and only its class
changes, so that hooks, tied weights and references to it all keep working."""

import functools
import inspect
import re
import warnings
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor

from opkiln.torch._norms.autocast import may_autocast, result_dtype
from opkiln.torch._norms.op import normalize
from opkiln.torch._norms.proof import prove_rms_norm, whole_shape

from ._fused_norm import normalize_fused
from ._norm import LayerNorm, RMSNorm, _NormModule

Model = TypeVar("Model", bound=torch.nn.Module)


class _ProvenRMSNorm(RMSNorm):
    """Gives its result the dtype that the original class would."""

    result_dtypes: Any

    def forward(self, hidden_states: Tensor) -> Any:  # type: ignore[override]
        weight: Any = self.weight
        case = hidden_states.dtype, weight.dtype
        dtype = self.result_dtypes.get(case)
        if may_autocast() and result_dtype("pow", hidden_states, None) is torch.float32:
            dtype = self.result_dtypes.get((*case, torch.float32), dtype)
        # When the swap was made, ZeRO-3 or FSDP may have held only a part of the weight.
        shape = weight.shape[-1:] if isinstance(weight, Tensor) else self.normalized_shape
        plain = False, hidden_states, shape, weight, None, self.eps, dtype
        if self.weight_offset:
            return normalize_fused(*plain, None, self.weight_offset, None, None)
        return normalize(*plain, self.memory_efficient)


@functools.lru_cache(maxsize=None)
def _swapped_class(ours: type, theirs: type) -> type:
    """It is still one of `theirs`, by which libraries choose weight decay and initialisation."""
    if issubclass(ours, theirs):
        return ours

    def reduce(self: Any, _: int) -> Any:
        return _new_swapped, (ours, theirs), vars(self)

    return type(theirs.__name__, (ours, theirs), {"__reduce_ex__": reduce, "__module__": __name__})


def _new_swapped(ours: type, theirs: type) -> Any:
    return object.__new__(_swapped_class(ours, theirs))


def _our_class_for(module: torch.nn.Module) -> Optional[type]:
    """Also gives the module the attributes that this class reads."""
    kind = type(module)
    # A hook has replaced this module's forward, or a parametrization its weight.
    if "forward" in vars(module) or "weight" not in module._parameters:
        return None
    for ours in (LayerNorm, RMSNorm):
        theirs: Any = getattr(torch.nn, ours.__name__, None)
        if theirs is not None and isinstance(module, theirs) and kind.forward is theirs.forward:
            return ours
    form = (
        prove_rms_norm(module) if len(inspect.signature(module.forward).parameters) == 1 else None
    )
    if form is None:
        return None
    vars(module).update(
        normalized_shape=whole_shape(module.get_parameter("weight")),
        elementwise_affine=True,
        eps=form.eps,
        weight_offset=form.weight_offset,
        result_dtypes=form.dtypes,
    )
    return _ProvenRMSNorm


def swap_norms(model: Model) -> Model:
    """Make the model's LayerNorms and RMSNorms run on opkiln's ops, in place, and return it.

    The parameters and the state dict stay as they are. A class that has a norm's name and is not
    proven to compute one is left alone, and a warning names it.
    """
    left = set()
    for module in model.modules():
        kind: type = type(module)
        is_named = any(re.search("layer_?norm|rms_?norm", it.__name__, re.I) for it in kind.__mro__)
        if isinstance(module, _NormModule) or not is_named:
            continue
        ours = _our_class_for(module)
        if ours is None:
            left.add(f"{kind.__module__}.{kind.__qualname__}")
        else:
            module.__class__ = _swapped_class(ours, kind)
    if left:
        warnings.warn(
            f"swap_norms leaves {', '.join(sorted(left))} alone, since it cannot prove that"
            " opkiln's norms compute the same",
            stacklevel=2,
        )
    return model
