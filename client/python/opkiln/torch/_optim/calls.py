"""Runs calls of fused_optim on torch tensors of any layout, eagerly or under torch.compile."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.torch._support import (
    HAS_CUSTOM_OPS,
    built_in,
    has_dispatch_mode,
    is_compiling,
    is_zero_tensor,
)

# A zero gradient changes nothing in these, so a sparse one means the same as its dense form.
_TAKE_SPARSE = ("sgd", "adagrad", "l2norm")
# Tensors with a row for each position of the lists.
_BY_POSITION = ("_squares", "_squares_to", "_salts")


class Call(NamedTuple):
    """One function's keyword arguments. Values in `written` and `read` are tensors or lists."""

    function: str
    written: dict[str, Any]
    read: dict[str, Any]
    options: dict[str, float]


def _invoke(call: Call, **overrides: Tensor) -> None:
    read = {**call.read, **overrides}
    getattr(built_in("fused_optim"), call.function)(**call.written, **read, **call.options)


def _model_of(leader: Tensor) -> Tensor:
    """A dense layout that is the leader's own, if it has one."""
    if leader.layout != torch.strided:
        return torch.empty(leader.shape, device="meta")
    return leader if leader.is_contiguous() else torch.empty_like(leader, device="meta")


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)


def needs_copies(row: list[Tensor]) -> bool:
    """Whether the op would refuse the tensors of one position for their form."""
    if any(it.layout != torch.strided or it.is_complex() or _is_lazy(it) for it in row):
        return True
    if all(tensor.is_contiguous() for tensor in row):
        return False
    strides = _model_of(row[0]).stride()
    return any(tensor.stride() != strides for tensor in row)


def _flat_form(tensor: Tensor, model: Tensor, is_written: bool) -> Tensor:
    """The tensor itself if it is dense and ordered like the model, else a copy that is."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    repeats = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
    if tensor.shape != model.shape or (is_written and repeats):
        return tensor  # The op says what is wrong with it.
    is_alike = tensor.stride() == model.stride() or (
        tensor.is_contiguous() and model.is_contiguous()
    )
    if is_alike and not _is_lazy(tensor):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _flattened(call: Call) -> tuple[Call, list[tuple[Tensor, Tensor]]]:
    """A call whose tensors the op takes, and the (tensor, stand-in) pairs to copy back after it."""
    if call.function not in _TAKE_SPARSE and any(g.layout != torch.strided for g in call.read["g"]):
        raise RuntimeError(f"{call.function} does not support sparse gradients; SGD and Adagrad do")
    written, read = (
        {name: list(value) if isinstance(value, list) else value for name, value in part.items()}
        for part in (call.written, call.read)
    )
    lists = [
        (value, part is written)
        for part in (written, read)
        for name, value in part.items()
        if isinstance(value, list) and not name.endswith("steps")
    ]
    stand_ins = []
    for index, row in enumerate(zip(*(tensors for tensors, _ in lists))):
        if needs_copies(list(row)):
            model = _model_of(row[0])
            for tensor, (tensors, is_written) in zip(row, lists):
                form = _flat_form(tensor, model, is_written)
                stand_ins += [(tensor, form)] if is_written and form is not tensor else []
                tensors[index] = torch.view_as_real(form) if form.is_complex() else form
    options = call.options
    if call.function == "adagrad" and any(g.layout != torch.strided for g in call.read["g"]):
        # The rows that a sparse gradient leaves out must stay as they are, and not become 0 / 0.
        options = {**options, "eps": options["eps"] or torch.finfo(torch.float32).tiny}
    return Call(call.function, written, read, options), stand_ins


def _position(call: Call, index: int) -> Call:
    written, read = (
        {
            name: value[index : index + 1]
            if isinstance(value, list) or name in _BY_POSITION
            else value
            for name, value in part.items()
        }
        for part in (call.written, call.read)
    )
    return call._replace(written=written, read=read)


@functools.lru_cache(maxsize=None)
def _only_checking() -> Tensor:
    """A call that is told to skip is checked like any other."""
    return torch.ones((), dtype=torch.int32, device="cpu")


def _run(call: Call, **overrides: Tensor) -> Call:
    """Returns the call in the form that is quickest to run again."""
    # The op checks everything before it writes, so ordinary tensors need no checks in Python.
    try:
        _invoke(call, **overrides)
        return call
    except (TypeError, ValueError):
        if not isinstance(call.read["g" if "g" in call.read else "x"], list):
            raise  # A plan's columns are in the op's form, so the fault is elsewhere.
        flat, stand_ins = _flattened(call)
    if overrides or not stand_ins:
        _invoke(flat, **overrides)
        return call if stand_ins else flat
    _invoke(flat, skip=_only_checking())
    # Two tensors that share memory would each get a copy, and one update would be lost.
    for index in range(len(call.read["g"])):
        flat, stand_ins = _flattened(_position(call, index))
        _invoke(flat)
        for tensor, stand_in in stand_ins:
            is_dense = tensor.layout == torch.strided
            tensor.copy_(stand_in if is_dense else stand_in.sparse_mask(tensor.coalesce()))
    return call


def _pack(arguments: dict[str, Any]) -> tuple[str, list[Tensor]]:
    """Turns {"p": [a, b], "total": c} into "p*2 total" and [a, b, c]."""
    words, tensors = [], []
    for name, value in arguments.items():
        words.append(f"{name}*{len(value)}" if isinstance(value, list) else name)
        tensors += value if isinstance(value, list) else [value]
    return " ".join(words), tensors


def _unpack(words: str, tensors: list[Tensor]) -> dict[str, Any]:
    rest = iter(tensors)
    return {
        name: [next(rest) for _ in range(int(count))] if count else next(rest)
        for name, _, count in (word.partition("*") for word in words.split())
    }


def _run_packed(
    function: str,
    written_names: str,
    written: list[Tensor],
    read_names: str,
    read: list[Tensor],
    option_names: str,
    options: list[float],
) -> None:
    named = dict(zip(option_names.split(), options))
    _run(Call(function, _unpack(written_names, written), _unpack(read_names, read), named))


if HAS_CUSTOM_OPS:
    torch.library.custom_op(
        "opkiln::fused_optim",
        _run_packed,
        mutates_args=("written",),
        schema="(str function, str written_names, Tensor(a!)[] written, str read_names,"
        " Tensor[] read, str option_names, Scalar[] options) -> ()",
    )


def is_recorded() -> bool:
    """Whether something must see the step as an operator: a compiler, a tracer or fake tensors."""
    return HAS_CUSTOM_OPS and (is_compiling() or has_dispatch_mode())


def run(call: Call) -> None:
    if is_recorded():
        options = " ".join(call.options.keys()), list(call.options.values())
        torch.ops.opkiln.fused_optim(
            call.function, *_pack(call.written), *_pack(call.read), *options
        )
    else:
        _run(call)


def run_all(calls: list[Call]) -> None:
    """Runs optimizer steps. If one of them would be refused, none has written anything."""
    if len(calls) > 1 and not is_recorded():
        calls = [calls[0], *(_run(call, skip=_only_checking()) for call in calls[1:])]
    for call in calls:
        run(call)
