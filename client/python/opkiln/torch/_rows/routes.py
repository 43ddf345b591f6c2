"""Decides whether a row op's kernel may run. If that is in doubt, it may not.

A kernel works on memory, unseen by torch's dispatcher. So it may run only on tensors whose memory
is their value, and only while nothing follows or changes torch's operations.
"""

import enum
from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad

from opkiln._native import are_plain_floats
from opkiln.torch._support import is_compiling, is_jit_tracing, is_transforming


class Route(enum.Enum):
    KERNEL = "the kernel alone, as no gradient is wanted"
    FUNCTION = "the kernel in an autograd.Function, whose backward pass asks again"
    FUNCTION_IN_TORCH = "the same, but with torch's operations in the forward pass"
    CUSTOM_OP = "a custom op in the graph of torch.compile"
    TORCH = "torch's own operations"


# Reading a member from its class would slow a small call measurably.
KERNEL, FUNCTION, FUNCTION_IN_TORCH, CUSTOM_OP, TORCH = Route

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHECKPOINT = "torch.utils.checkpoint"
# A ROCm build of torch calls its GPUs "cuda" too.
_IS_ROCM = torch.version.hip is not None

# A version of torch that lacks one of these also lacks what it asks about.
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", int)
_count_function_modes = getattr(torch._C, "_len_torch_function_stack", int)
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_compiler: Any = getattr(torch, "compiler", None)

# True only while torch.compile reads the caller's bytecode, which cannot be said of is_compiling.
_is_in_dynamo: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", bool)


def route_for(tensors: Tuple[Any, ...]) -> Route:
    """How an op is to run on these tensors. Its input comes first, and the others may be None."""
    if forward_ad._current_level >= 0 or is_transforming():
        return TORCH
    has_function_mode = _count_function_modes() and _has_function_mode()
    if is_compiling():
        suits = not (_may_be_exporting() or has_function_mode)
        return CUSTOM_OP if suits and all(map(_suits_custom_op, tensors)) else TORCH
    has_mode = has_function_mode or _count_dispatch_modes()
    if has_mode and not _may_rerun_outside_modes():
        return TORCH
    if is_jit_tracing() or not are_plain_floats(tensors) or (_IS_ROCM and tensors[0].is_cuda):
        return TORCH
    if has_mode:
        # Both runs must save the same tensors, so TORCH will not do.
        return FUNCTION_IN_TORCH
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad and not is_inference_mode_enabled():
                return FUNCTION
    return KERNEL


def is_plain_mask(mask: Optional[Tensor]) -> bool:
    """For a tensor that is no float, and so cannot be given to route_for."""
    return mask is None or (type(mask) in _PLAIN_TYPES and mask.layout is torch.strided)


def may_run_kernel(tensors: Tuple[Any, ...]) -> bool:
    """For code that cannot choose its route, such as a backward pass."""
    # In a backward pass, torch.compile forbids some of route_for's questions.
    return not _is_in_dynamo() and route_for(tensors) is KERNEL


def is_traced_by_compiler(tensor: Tensor) -> bool:
    """Whether this stands for a plain tensor while the backward pass of a custom op is traced."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return type(tensor) in (FakeTensor, FunctionalTensor) and not is_grad_enabled()


def _may_be_exporting() -> bool:
    # In the releases that have this flag, torch.compile takes is_exporting() to be always true.
    if hasattr(_compiler, "_is_exporting_flag"):
        return bool(_compiler._is_exporting_flag)
    return not hasattr(_compiler, "is_exporting") or _compiler.is_exporting()


def _suits_custom_op(tensor: Optional[Tensor]) -> bool:
    """The dispatcher itself gives a custom op real memory for lazy views and lazy zeros."""
    return tensor is None or (
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype in _FLOATS
        and (tensor.device.type == "cpu" or (tensor.is_cuda and not _IS_ROCM))
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def _has_function_mode() -> bool:
    """Leaves out the mode behind torch.set_default_device, which changes only constructors."""
    modes = map(torch._C._get_function_stack_at, range(_count_function_modes()))
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def _may_rerun_outside_modes() -> bool:
    """True within a checkpoint, unless it is a selective one, which has a mode in both runs."""
    hooks = _saved_tensor_hooks(False) if _saved_tensor_hooks else None
    if hooks is None or getattr(hooks[0], "__module__", None) != _CHECKPOINT:
        return False
    modes = map(torch._C._get_dispatch_stack_at, range(_count_dispatch_modes()))
    return all(type(mode).__module__ != _CHECKPOINT for mode in modes)
