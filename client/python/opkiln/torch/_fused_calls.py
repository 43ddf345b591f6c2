"""Runs calls of fused_optim on torch tensors of any layout, eagerly or under torch.compile."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._support import HAS_CUSTOM_OPS, built_in, is_compiling, is_fx_tracing, is_zero_tensor

# A zero gradient changes nothing in these, so a sparse one means the same as its dense form.
_TAKE_SPARSE = ("sgd", "adagrad", "l2norm")


class Call(NamedTuple):
    """One function's keyword arguments. Values in `written` and `read` are tensors or lists."""

    function: str
    written: dict[str, Any]
    read: dict[str, Any]
    options: dict[str, float]


def _invoke(call: Call, **overrides: Tensor) -> None:
    read = {**call.read, **overrides}
    getattr(built_in("fused_optim"), call.function)(**call.written, **read, **call.options)


def _flat_form(tensor: Tensor, model: Tensor, is_written: bool) -> Tensor:
    """The tensor itself if it is dense and ordered like the model, else a copy that is."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    repeats = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
    if tensor.shape != model.shape or (is_written and repeats):
        return tensor  # The op says what is wrong with it.
    is_lazy = tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)
    if tensor.stride() == model.stride() and not is_lazy:
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _flattened(call: Call) -> tuple[Call, list[tuple[Tensor, Tensor]]]:
    """A call whose tensors the op takes, and the (tensor, stand-in) pairs to copy back after it."""
    if call.function not in _TAKE_SPARSE and any(g.layout != torch.strided for g in call.read["g"]):
        raise RuntimeError(f"{call.function} does not support sparse gradients; SGD and Adagrad do")
    leaders = call.written["p"] if "p" in call.written else call.read["x"]
    models = [
        torch.empty_like(leader, device="meta")
        if leader.layout == torch.strided
        else torch.empty(leader.shape, device="meta")
        for leader in leaders
    ]
    stand_ins: list[tuple[Tensor, Tensor]] = []

    def convert(name: str, value: Any, is_written: bool) -> Any:
        if not isinstance(value, list) or name == "steps":
            return value
        forms = [_flat_form(tensor, model, is_written) for tensor, model in zip(value, models)]
        if is_written:
            stand_ins.extend(pair for pair in zip(value, forms) if pair[0] is not pair[1])
        return [torch.view_as_real(form) if form.is_complex() else form for form in forms]

    written = {name: convert(name, value, True) for name, value in call.written.items()}
    read = {name: convert(name, value, False) for name, value in call.read.items()}
    return call._replace(written=written, read=read), stand_ins


def _run(call: Call, **overrides: Tensor) -> None:
    # The op checks everything before it writes, so ordinary tensors need no checks in Python.
    try:
        return _invoke(call, **overrides)
    except (TypeError, ValueError):
        flat, stand_ins = _flattened(call)
    _invoke(flat, **overrides)
    if not overrides:
        for tensor, stand_in in stand_ins:
            is_dense = tensor.layout == torch.strided
            tensor.copy_(stand_in if is_dense else stand_in.sparse_mask(tensor.coalesce()))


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


def _is_recorded() -> bool:
    return HAS_CUSTOM_OPS and (is_compiling() or is_fx_tracing())


def run(call: Call) -> None:
    if _is_recorded():
        options = " ".join(call.options.keys()), list(call.options.values())
        torch.ops.opkiln.fused_optim(
            call.function, *_pack(call.written), *_pack(call.read), *options
        )
    else:
        _run(call)


def run_all(calls: list[Call]) -> None:
    """Runs optimizer steps. If one of them would be refused, none has written anything."""
    if len(calls) > 1 and not _is_recorded():
        # A skipped call is checked like any other. The longest goes first, and so is checked once.
        calls = sorted(calls, key=lambda call: -len(call.read["g"]))
        skip = torch.ones((), dtype=torch.int32, device="cpu")
        for call in calls[1:]:
            _run(call, skip=skip)
    for call in calls:
        run(call)
