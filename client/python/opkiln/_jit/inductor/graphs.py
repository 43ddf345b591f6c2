"""What torch's key for a graph leaves out, and whether the graph holds the user's text or data."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from types import FunctionType
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch.fx.node import map_aggregate

_TORCH_FOLDER = os.path.dirname(torch.__file__) + "/"
_TORCH_NAMESPACES = {
    *("aten", "prim", "prims", "rngprims", "inductor", "quantized", "mkl", "mkldnn", "onednn"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"),
    *("fsdp", "symm_mem", "streams", "profiler"),
}
_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor")


class _UnknownCodeError(Exception):
    """Compiling the graph runs code that no key covers."""


class Graph(NamedTuple):
    key: tuple[str, ...] | None = ()  # To add to torch's. None keeps it out of the store.
    has_constants: bool = False
    has_user_kernels: bool = False  # Inductor copies their source into its own.


def describe(graph: Any) -> Graph:
    """For Inductor's input, in which custom ops' backward functions have already been traced."""
    try:
        uses = list(_uses(graph))
    except AttributeError:  # A node names an attribute that is gone.
        return Graph(None, has_constants=True)
    key: tuple[str, ...] | None
    try:
        key = tuple(part for node, used in uses for part in _key_parts(node, used))
    except Exception:  # Also where this torch lacks what we look at.
        key = None
    return Graph(
        key,
        has_constants=any(isinstance(used, torch.Tensor) for _, used in uses),
        has_user_kernels=any("triton_kernel" in getattr(used, "__name__", "") for _, used in uses),
    )


def describe_untraced(graph: Any, inputs: Iterable[Any]) -> Graph:
    """For AOTAutograd's input. It runs the Python of custom ops and of tensor subclasses."""
    try:
        for used in (*(used for _, used in _uses(getattr(graph, "gm", graph))), *inputs):
            _require_torchs(used)
        for decomposition in sys.modules["torch._inductor.decomposition"].decompositions.values():
            _require_torchs(decomposition)
        # Their names are like "aten/tanh/AutogradCPU".
        is_replaced = any(
            re.match("aten/.*/(Autograd|Composite)", it) for it in torch.library._impls
        )
    except Exception:
        return Graph(None)
    return Graph(None if is_replaced else ())


def _uses(graph: Any) -> Iterator[tuple[Any, Any]]:
    """Each node with each function and attribute that it names, in subgraphs too."""
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            arguments: list[Any] = []
            map_aggregate((node.args, node.kwargs), arguments.append)
            named = list(filter(callable, [node.target, *arguments]))
            if node.op in ("get_attr", "call_module"):
                named.append(operator.attrgetter(node.target)(module))
            yield from ((node, it) for it in named if not isinstance(it, torch.fx.GraphModule))


def _require_torchs(used: Any) -> None:
    if not _is_torchs(used):
        raise _UnknownCodeError


def _is_torchs(used: Any) -> bool:
    kind = type(used)
    if isinstance(used, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(used).partition(".")[0] in _TORCH_NAMESPACES
    if isinstance(used, torch.Tensor):
        return kind.__name__ in _PLAIN_TENSORS and _is_torchs(kind)
    if isinstance(used, torch.nn.Module) or "ScriptObject" in kind.__name__:
        return False
    if isinstance(used, functools.partial):
        return _is_torchs(used.func)
    if isinstance(used, FunctionType):
        inner = getattr(used, "__wrapped__", None)
        return used.__code__.co_filename.startswith(_TORCH_FOLDER) and _is_torchs(inner)
    module = getattr(getattr(used, "__objclass__", used), "__module__", kind.__module__)
    return str(module).partition(".")[0] in ("torch", "builtins", "math", "_operator")


def _key_parts(node: Any, used: Any) -> list[str]:
    if not isinstance(used, torch._ops.OpOverload):
        _require_torchs(used)
        return []
    lowering = sys.modules["torch._inductor.lowering"]
    _require_torchs(lowering.lowerings.get(used))
    # Custom ops that are tuned are among these, and their ranks may be measured together.
    if used in getattr(lowering, "user_lowerings", ()):
        raise _UnknownCodeError
    if _is_torchs(used):
        return []
    # Inductor asks the op's fake function again. Given the same strides, it says what it said then.
    constraint = torch._library.utils.get_layout_constraint_tag(used)
    if constraint != torch.Tag.needs_exact_strides or node.meta.get("unbacked_bindings"):
        raise _UnknownCodeError
    results = repr(map_aggregate(node.meta["val"], _layout))
    return [node.name, str(used._schema), str(used.tags), results]


def _layout(it: Any) -> Any:
    if not isinstance(it, torch.Tensor):
        return it
    return str((it.dtype, it.device.type, it.shape, it.stride(), it.storage_offset()))
