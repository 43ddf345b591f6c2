"""The built-in ops, and questions that not every version of torch can be asked."""

import functools
from typing import Any, Callable

import torch

import opkiln

built_in: Callable[[str], Any] = functools.lru_cache(maxsize=None)(opkiln.load_op)


def _never(*_: Any) -> bool:
    return False


# A version that lacks one of these also lacks what it asks about.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _never)
is_transforming = getattr(torch._C, "_are_functorch_transforms_active", _never)
is_jit_tracing = getattr(torch._C, "_get_tracing_state", _never)
is_capturing = getattr(torch.cuda, "is_current_stream_capturing", _never)
# Some derivatives, such as sgn's, are zeros with no storage.
is_zero_tensor = getattr(torch.Tensor, "_is_zerotensor", _never)
has_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", _never)
HAS_CUSTOM_OPS = hasattr(getattr(torch, "library", None), "custom_op")
