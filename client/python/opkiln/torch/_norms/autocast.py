"""The dtype of a norm's output under autocast.

torch's rules differ between its releases and devices, so its own function is tried on no elements.
"""

import contextlib
import functools
import threading
import warnings
from typing import Any, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

# It is true for any device, and torch.compile takes it for a constant.
may_autocast = getattr(torch._C, "_is_any_autocast_enabled", torch.is_autocast_enabled)

_IS_BY_DEVICE = hasattr(torch, "get_autocast_dtype")

_FUNCTIONS: Any = {
    "layer_norm": lambda x, weight: F.layer_norm(x, (0,), weight),
    "rms_norm": lambda x, weight: F.rms_norm(x, (0,), weight),
    "pow": lambda x, _: x.pow(2),
}


def result_dtype(function: str, x: Any, weight: Any) -> Optional[torch.dtype]:
    """What torch's function gives for these. None if autocast is off, or torch refuses them."""
    if not isinstance(x, Tensor):
        return None
    of_weight = weight.dtype if isinstance(weight, Tensor) else None
    return _result_dtype(function, x.device, x.dtype, of_weight)


def _result_dtype(function: str, device: torch.device, *dtypes: Any) -> Optional[torch.dtype]:
    kind = device.type
    if not _IS_BY_DEVICE:
        # These releases have no rms_norm to follow, and on CUDA run the other two in float32.
        is_on = kind == "cuda" and torch.is_autocast_enabled()
        return torch.promote_types(dtypes[0], torch.float32) if is_on else None
    if not torch._C._is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return None
    return _ask_torch(function, device, torch.get_autocast_dtype(kind), *dtypes)


# torch.compile runs it as it is, and compiles again if autocast changes.
_result_dtype._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=None)
def _ask_torch(function: str, device: Any, narrow: Any, *dtypes: Any) -> Optional[torch.dtype]:
    answers: List[torch.dtype] = []

    def ask() -> None:
        torch.set_autocast_enabled(device.type, True)
        torch.set_autocast_dtype(device.type, narrow)
        with _faked_if_absent(device), contextlib.suppress(RuntimeError):
            operands = (it and torch.empty(0, dtype=it, device=device) for it in dtypes)
            answers.append(_FUNCTIONS[function](*operands).dtype)

    # No mode, tracer or transform of the caller's sees another thread.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()
    return answers[0] if answers else None


def _faked_if_absent(device: torch.device) -> Any:
    """A fake tensor may be on a GPU that the machine lacks."""
    if device.type != "cuda" or (device.index or 0) < torch.cuda.device_count():
        return contextlib.nullcontext()
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode()
