"""What help() and inspect.signature show of an op's functions."""

from __future__ import annotations

import keyword
from inspect import Parameter, Signature
from typing import Any

from ._native import Function

_RESULT_TYPES = {"": None, "bool": bool, "float32": float, "float64": float}


class _CppType(str):
    def __repr__(self) -> str:
        return str(self)


def _parameter(position: int, described: tuple[Any, ...], by_position: bool) -> Parameter:
    name, cpp_type, _, *default = described
    return Parameter(
        name + "_" * keyword.iskeyword(name) if name.isidentifier() else f"arg{position + 1}",
        Parameter.POSITIONAL_ONLY if by_position else Parameter.POSITIONAL_OR_KEYWORD,
        default=default[0] if default else Parameter.empty,
        annotation=_CppType(cpp_type),
    )


def signature(function: Function) -> Signature:
    _, _, params, result = function._describe()
    if params is None:
        parameters = [
            Parameter("arguments", Parameter.VAR_POSITIONAL),
            Parameter("keywords", Parameter.VAR_KEYWORD),
        ]
    else:
        last_unnamed = max((at for at, param in enumerate(params) if not param[0]), default=-1)
        parameters = [_parameter(at, param, at <= last_unnamed) for at, param in enumerate(params)]
    return Signature(parameters, return_annotation=_RESULT_TYPES.get(result, int))


def help_text(function: Function) -> str:
    kind, doc, params, _ = function._describe()
    if kind == "host":
        return doc
    if kind in ("variable", "constant"):
        declared = f" of type {params[0][1]}" if params else ""
        return f"{doc}\n\nA variable{declared} on each GPU, with get() and set(value).".lstrip()
    name = function.__name__ + "<...>" * (kind == "template" and "<" not in function.__name__)
    kernel = f"op.{name}" if name.isidentifier() else f'op["{name}"]'
    return f"{doc}\n\nLaunch as {kernel}[grid, block, shared_bytes=0, stream=None](...)".lstrip()
