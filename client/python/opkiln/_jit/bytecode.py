"""What a function's code says, without its file and lines."""

from __future__ import annotations

import collections
import dis
import hashlib
import itertools
import sys
import types
from typing import Any, Iterator, Tuple

_Step = Tuple[str, Any]
_IMPORT = dis.opmap["IMPORT_NAME"]
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# The low bit of these ones' argument is a flag.
_SHIFTS = {"LOAD_GLOBAL": sys.version_info >= (3, 11), "LOAD_ATTR": sys.version_info >= (3, 12)}
_NAME_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", *_ATTRIBUTE_LOADS}
_FILLERS = {"CACHE", "EXTENDED_ARG", "PUSH_NULL"}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> str:
    if isinstance(value, frozenset):  # Its order differs from process to process.
        return repr(sorted(map(repr, value)))
    return "code" if isinstance(value, types.CodeType) else repr(value)


def _all_steps(code: types.CodeType) -> list[_Step]:
    return [
        (it.opname, it.argval) for it in dis.get_instructions(code) if it.opname not in _FILLERS
    ]


def _quick_steps(code: types.CodeType) -> list[_Step]:
    """With values only for global names, attributes and constants. dis takes 20 times as long."""
    steps: list[_Step] = []
    operations, high = code.co_code[::2], 0
    for operation, low in itertools.compress(zip(operations, code.co_code[1::2]), operations):
        name, argument = dis.opname[operation], high | low
        high = argument << 8 if name == "EXTENDED_ARG" else 0
        if name in _NAME_LOADS:
            steps.append((name, code.co_names[argument >> _SHIFTS.get(name, 0)]))
        elif name not in _FILLERS:
            steps.append((name, code.co_consts[argument] if name == "LOAD_CONST" else None))
    return steps


def _attributes_after(steps: list[_Step], at: int) -> tuple[str, ...]:
    end = at + 1
    while steps[end][0] in _ATTRIBUTE_LOADS:
        end += 1
    is_asked = steps[at - 1] in (("LOAD_GLOBAL", "getattr"), ("LOAD_GLOBAL", "hasattr"))
    is_literal = steps[end][0] == "LOAD_CONST" and isinstance(steps[end][1], str)
    if is_asked and is_literal and steps[end + 1][0].startswith(("LOAD_CONST", "CALL", "PRECALL")):
        end += 1
    return tuple(name for _, name in steps[at + 1 : end])


class Code:
    """`uses` has, for each variable, the chains of attributes with which it is loaded."""

    def __init__(self, code: types.CodeType) -> None:
        parts = list(_nested(code))
        digest = hashlib.sha256()
        for part in parts:
            counts = part.co_argcount, part.co_kwonlyargcount, part.co_posonlyargcount
            names = part.co_names, part.co_varnames, part.co_freevars, counts
            digest.update(part.co_code + repr((names, [*map(_constant, part.co_consts)])).encode())
        self.digest = digest.hexdigest()
        self.names = sorted({name for part in parts for name in part.co_names})
        constants = [it for part in parts for it in part.co_consts]
        constants += [it for group in constants if type(group) is tuple for it in group]
        self.texts = {it for it in constants if isinstance(it, str) and it.isidentifier()}
        has_imports = any(_IMPORT in part.co_code[::2] for part in parts)
        steps = [it for part in parts for it in (_all_steps if has_imports else _quick_steps)(part)]
        self.uses: dict[str, set[tuple[str, ...]]] = collections.defaultdict(set)
        # The arguments of __import__, then the attributes that lead to the variable's value.
        self.imports: list[tuple[str, int, tuple[str, ...], tuple[str, ...], str]] = []
        for at, (name, value) in enumerate(steps):
            if name == "IMPORT_NAME":
                self._read_import(steps, at)
            elif value is None or name in ("LOAD_CONST", "LOAD_CLOSURE", *_ATTRIBUTE_LOADS):
                pass
            elif "LOAD_" in name:
                *others, last = value if isinstance(value, tuple) else [value]
                self.uses[last].add(_attributes_after(steps, at))
                for other in others if name.startswith("LOAD_") else ():
                    self.uses[other].add(())

    def _read_import(self, steps: list[_Step], at: int) -> None:
        arguments = steps[at][1], steps[at - 2][1], steps[at - 1][1] or ()
        path: tuple[str, ...] = ()
        left = len(arguments[2]) or 1
        for name, value in steps[at + 1 :]:
            if name == "IMPORT_FROM":
                path += (value,)
            elif name.startswith("STORE_"):
                self.imports.append((*arguments, path, value if type(value) is str else value[0]))
                path, left = (), left - 1
                if not left:
                    return


_codes: dict[int, tuple[types.CodeType, Code]] = {}


def read(code: types.CodeType) -> Code:
    if id(code) not in _codes:
        _codes[id(code)] = code, Code(code)
    return _codes[id(code)][1]
