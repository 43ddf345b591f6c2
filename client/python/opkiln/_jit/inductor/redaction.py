"""Takes the user's text out of the pickles that Inductor caches."""

from __future__ import annotations

import io
import pickle
import re
from typing import Any, Callable

import torch

# Attributes that only logs, profiles and messages show, and what takes the place of each.
_BLANKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(
        (
            *("aot_backward_graph_str", "aot_forward_graph_str", "aot_joint_graph_str"),
            *("inductor_provenance_mapping_str", "inductor_provenance_stack_traces_str"),
            *("min_cut_info_str", "mutating_use_stack_trace", "stack_trace"),
        ),
        lambda _: None,
    ),
    "runnable_graph_str": lambda _: "",  # It also lists environment variables.
    "inductor_post_grad_graph_str": lambda _: "",
    "cache_linemap": lambda _: [],
    "_fx_graph_cache_debug_lines": lambda _: [],
    "fx_graph_cache_info": lambda info: (info[0], []),
    "stack_traces": lambda traces: [None] * len(traces),
    "tangent_source_stack_traces": lambda traces: [None] * len(traces),
}
_STACK_TRACE = re.compile(rb'File \\*"[^"\n]+", line \d|# File: ')


class _Redactor(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (torch.Tensor, torch.ScriptObject)):
            raise pickle.PicklingError("it holds data")
        if not isinstance(value, type):
            attributes = {*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())}
            for name in attributes & _BLANKS.keys():
                old = getattr(value, name)
                object.__setattr__(value, name, old and _BLANKS[name](old))
        return NotImplemented


def redact(pickled: bytes) -> bytes | None:
    """None if a tensor is in it, or if a stack trace is left, as it may be with a newer torch."""
    output = io.BytesIO()
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            _Redactor(output).dump(pickle.loads(pickled))
    except Exception:
        return None
    return None if _STACK_TRACE.search(output.getvalue()) else output.getvalue()
