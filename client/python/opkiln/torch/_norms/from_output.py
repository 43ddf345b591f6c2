"""Decides whether a norm's backward pass can do with the output in place of the input.

It cannot where a weight is zero, or small beside its bias. No buffer of a fixed size can make up
for that, as all weights may be zero, so for such parameters the input is kept after all.

A GPU's weights are not known to the host, which is usually well ahead. So a small kernel writes its
answer to pinned memory, and the input is held until a later call finds it there.
"""

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from typing import Any, Deque, Optional, Tuple

import torch
from torch import Tensor

from opkiln.torch._rows.op import Options
from opkiln.torch._support import built_in, is_capturing

# More than a GPU's queue holds. An answer that is overwritten only counts as not yet given.
_ANSWERS = 4096
# Inputs that await their answers may take this share of the memory that is still free.
_SHARE_OF_FREE_MEMORY = 1 / 4
# Asking what is free takes long, so below this many bytes they are left alone.
_NEGLIGIBLE_BYTES = 2**28

_tickets = itertools.count(1)
_unanswered: Deque["weakref.ref[HeldInput]"] = collections.deque(maxlen=_ANSWERS)
_collecting = threading.Lock()


@functools.lru_cache(maxsize=None)
def _pinned_answers() -> Tuple[Tensor, Any]:
    """For the op to write and for us to read. They are never freed, as a kernel may be queued."""
    answers = torch.zeros(_ANSWERS, dtype=torch.int64, device="cpu", pin_memory=True)
    return answers, (ctypes.c_int64 * _ANSWERS).from_address(answers.data_ptr())


class HeldInput:
    """Holds an input until it is known that the output can replace it."""

    __slots__ = ("__weakref__", "_answers", "_ticket", "_version", "is_invertible", "x")

    def __init__(self, options: Options, x: Tensor, weight: Any, bias: Any) -> None:
        ask = built_in("layer_norm" if options[0] else "rms_norm")._ask_if_invertible
        weight = None if weight is None else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        dims, is_float16 = options[1], options[3] is torch.float16
        self._ticket = 0
        self.is_invertible: Optional[bool] = None
        if not x.is_cuda:
            self.is_invertible = ask(x, weight, bias, dims, is_float16)
        elif is_capturing():
            # Nobody would be there to read a replay's answer.
            self.is_invertible = False
        else:
            self._ticket = next(_tickets)
            answers, self._answers = _pinned_answers()
            ask(x, weight, bias, dims, is_float16, answers, self._ticket)
        self.x: Any = None if self.is_invertible else x.detach()
        self._version = 0 if self.is_invertible else x._version
        if self._ticket:
            _collect_answers(self)

    @property
    def has_asked_gpu(self) -> bool:
        return self._ticket != 0

    def is_answered(self) -> bool:
        if self.is_invertible is None:
            answer = self._answers[self._ticket % _ANSWERS]
            if answer >> 1 != self._ticket:
                return False
            self.is_invertible = bool(answer & 1)
            self.x = None if self.is_invertible else self.x
        return True

    def wait(self) -> None:
        if (x := self.x) is not None and not self.is_answered():
            torch.cuda.current_stream(x.device).synchronize()
            self.is_answered()

    def choose(self, y: Tensor) -> Tuple[Tensor, bool, Optional[Tensor]]:
        """The backward pass's rows, whether they are the output, and any input beside that."""
        is_answered, x = self.is_answered(), self.x
        if x is None:
            return y, True, None
        if x._version == self._version:
            return (x, False, None) if is_answered else (y, True, x)
        self.wait()
        if not self.is_invertible:
            raise RuntimeError(
                "the input of a memory-efficient norm was changed in place, but its backward pass"
                " needs it because a weight is nearly zero; use an operation that is not in place"
            )
        return y, True, None


def _collect_answers(newest: HeldInput) -> None:
    """Frees the inputs that it can. It waits only where they would otherwise fill the GPU."""
    with _collecting:
        _unanswered.append(weakref.ref(newest))
        while _unanswered and ((oldest := _unanswered[0]()) is None or oldest.is_answered()):
            _unanswered.popleft()
        if len(_unanswered) < 2 or (own := newest.x) is None:
            return
        waiting = [held for it in _unanswered if (held := it()) and not held.is_answered()]
    inputs = [x for held in waiting if (x := held.x) is not None]
    size = sum(x.numel() * x.element_size() for x in inputs)
    if size > _NEGLIGIBLE_BYTES and size > _SHARE_OF_FREE_MEMORY * _free_bytes(own.get_device()):
        for held in waiting:
            held.wait()


def _free_bytes(device: int) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
