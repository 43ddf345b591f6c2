"""Describes all that some Python code can reach, in words that are the same in every process.

It follows values, and the names in the code that it meets. Whatever it cannot describe, or could
answer otherwise on another machine, raises `UnsureError`.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import gc
import importlib
import os
import re
import sys
import types
from pathlib import Path
from typing import Any, Callable, Collection

from opkiln._jit import bytecode
from opkiln._system.digests import digest_of

# Their results depend only on their arguments.
_PURE = {
    *["builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "copy"],
    *["typing", "typing_extensions", "types", "enum", "dataclasses", "abc", "_abc", "numbers"],
    *["collections", "_collections", "contextlib", "inspect", "re", "struct", "_struct", "ast"],
    *["warnings", "_warnings", "logging", "textwrap", "fractions", "string", "__future__"],
}
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__"}
# They lead to values that no name does.
_INTROSPECTION = {"__subclasses__", "__globals__", "f_globals", "f_locals"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
_SEQUENCES = {tuple, list, collections.deque}
_MAPPINGS = {dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType}
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHED_FUNCTION = type(functools.lru_cache(print))
_HEAP_TYPE = 1 << 9
# What Python keeps in a class for itself.
_BOOKKEEPING = {"__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
# What the DSL keeps in a function for itself. Its other attributes there are the user's settings.
_DSLS_NOTES = re.compile(
    "_dsl_.*|_+pyir_.*|_preprocessed.*|_decorator_location|_original_code|set_name_prefix"
)
_MOST_OBJECTS = 100_000


class UnsureError(Exception):
    """Its text says what was met."""


def _module_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # A wrapper takes the __module__ of what it wraps.
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or "builtins")


def _is_native(kind: type) -> bool:
    """Its objects may hold more than their attributes show."""
    has_native_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_native_new or not kind.__flags__ & _HEAP_TYPE


class Reach:
    """`known` describes what its caller vouches for, and gives None for all else."""

    def __init__(
        self,
        known: Callable[[Reach, Any], str | None],
        is_trusted: Callable[[str], bool],
        memories: dict[int, list[Any]],
    ) -> None:
        self._known, self._is_trusted = known, is_trusted
        self._memories = memories  # What each memoized function held when it was first met.
        self.attributes: dict[int, dict[str, Any]] = {}  # In place of those objects' own.
        # Their __init__, which often asks the GPU, has run. It counts only if it could run again.
        self.constructed: set[type] = set()
        self._lines: dict[str, list[str]] = collections.defaultdict(list)
        self._labels: dict[int, tuple[Any, str]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._pending: collections.deque[tuple[str, str, Callable[[], str]]] = collections.deque()
        self._names: set[str] = set()
        # Methods that no code names so far. A name may still be computed.
        self.unnamed: list[tuple[type, str]] = []
        self._reads_environment = False
        self._files: dict[str, str] = {}

    def _is_fixed(self, module: str) -> bool:
        return self._is_trusted(module) or module.partition(".")[0] in _PURE

    def _label(self, value: Any, module: str, name: str, details: Callable[[], str]) -> str:
        """Describes it once, and later, so that cycles end and sharing shows."""
        if id(value) not in self._labels:
            if len(self._labels) > _MOST_OBJECTS:
                raise UnsureError(f"more than {_MOST_OBJECTS} objects")
            self._counts[name] += 1
            label = f"{name}#{self._counts[name]}"
            self._labels[id(value)] = value, label
            self._pending.append((module, label, details))
        return self._labels[id(value)][1]

    def describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN:
            self._names.update([value] if kind is str else [])
            return repr(value)
        if kind in _SEQUENCES:
            return f"{kind.__name__}({', '.join(map(self.describe, value))})"
        if kind in _MAPPINGS:
            factory = getattr(value, "default_factory", None)
            return f"{kind.__name__}{self.describe([factory, *value.items()])}"
        if kind in (set, frozenset):
            return f"set{sorted(map(self.describe, sorted(value, key=str)))}"
        if value is os.environ or value is os.getenv:
            self._reads_environment = True
            return "environment"
        if (text := self._known(self, value)) is not None:
            return text
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, type):
            self._names.update(["__init__"] if value in self.constructed else [])
            return self._class(value)
        return self._wrapper(value) or self._instance(value)

    def _wrapper(self, value: Any) -> str:
        kind = type(value)
        if kind is types.ModuleType and self._is_fixed(value.__name__):
            return str(value.__name__)
        if kind in (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType):
            owner = getattr(value, "__self__", None)
            name = f"{_module_of(value)}.{value.__qualname__}"
            if not self._is_fixed(_module_of(value)) or value.__name__ in _IMPURE_BUILTINS:
                raise UnsureError(name)
            return name + ("" if isinstance(owner, types.ModuleType) else self.describe(owner))
        if isinstance(value, _SLOTS) or kind.__name__ in ("wrapper_descriptor", "_tuplegetter"):
            return "slot"
        if kind is _CACHED_FUNCTION:
            return self._memoized(value)
        fields = {
            types.MethodType: ("__func__", "__self__"),
            staticmethod: ("__func__",),
            classmethod: ("__func__",),
            property: ("fget", "fset"),
            functools.partial: ("func", "args", "keywords", "__dict__"),
            functools.cached_property: ("func",),
            slice: ("start", "stop", "step"),
        }.get(kind)
        if fields:
            self._names.update(["__init__"] if kind is classmethod else [])
            return kind.__name__ + self.describe([getattr(value, name) for name in fields])
        if (
            _module_of(kind) in ("typing", "types", "collections.abc", "re")
            and kind is not types.SimpleNamespace
        ):
            inner = [getattr(value, name, None) for name in ("__origin__", "__args__")]
            return self.describe([kind.__name__, *inner] if any(inner) else repr(value))
        if _module_of(kind) != "logging":
            return ""
        if hasattr(value, "getEffectiveLevel"):
            return f"logger {value.getEffectiveLevel()} {value.disabled} {value.manager.disable}"
        return "logger"

    def _memoized(self, function: Any) -> str:
        """It may remember answers from before something that it reads was changed."""
        inner = function.__wrapped__
        if id(function) not in self._memories:
            own = type(function), inner, vars(function)
            held = [it for it in gc.get_referents(function) if not any(it is x for x in own)]
            is_empty = self._is_fixed(_module_of(inner)) or not function.cache_info().currsize
            self._memories[id(function)] = [] if is_empty else [*map(_copy_of, held)]
        attributes = [] if self._is_fixed(_module_of(inner)) else _attributes_of(function)
        return f"memoized {self.describe((inner, attributes, self._memories[id(function)]))}"

    def _instance(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, enum.Enum):
            own = [it for it in vars(value).items() if not re.fullmatch("_.+_", it[0])]
            return self.describe((kind, value._name_, value._value_, own))
        if kind is object:
            return self._label(value, "arguments", "sentinel", str)
        base: Any = next(filter(_is_native, kind.__mro__[:-1]), None)
        if base is types.ModuleType:
            raise UnsureError(f"the module {value.__name__} as a value")
        if base not in (None, types.SimpleNamespace, tuple, int, str, dict, list):
            raise UnsureError(f"a {kind.__module__}.{kind.__name__}")

        def details() -> str:
            state = dict(self.attributes.get(id(value), getattr(value, "__dict__", {})))
            for owner in kind.__mro__:
                slots = [k for k, v in vars(owner).items() if type(v) is types.MemberDescriptorType]
                state.update((it, getattr(value, it, ...)) for it in slots if it != "__dict__")
            content = None if base in (None, types.SimpleNamespace) else base(value)
            attributes = sorted(state.items(), key=lambda it: it[0])
            return self._uncalled(kind) + self.describe((attributes, content))

        return self._label(value, "objects", kind.__qualname__, details)

    def _uncalled(self, kind: type) -> str:
        return self._class(kind) if kind in self.constructed else self.describe(kind)

    def _class(self, value: type) -> str:
        module = _module_of(value)
        name = f"{module}.{value.__qualname__}"
        if self._is_fixed(module):
            return name
        if _is_native(value):
            raise UnsureError(name)

        def details() -> str:
            self._note_file(module, getattr(sys.modules.get(module), "__file__", None))
            inherited = {
                it
                for base in value.__mro__[1:]
                if self._is_trusted(_module_of(base))
                for it in vars(base)
            }
            members = []
            for key, member in vars(value).items():
                is_method = callable(member) or isinstance(
                    member, (property, classmethod, staticmethod)
                )
                # Python itself calls __these__, and enum calls _these_.
                is_implied = re.fullmatch("__.*|_.+_", key) or key in inherited
                has_run = key == "__init__" and value in self.constructed
                if has_run or (is_method and not is_implied):
                    self.unnamed.append((value, key))
                elif key not in _BOOKKEEPING:
                    members.append((key, member))
            bases = [*map(self._uncalled, value.__bases__)]
            return f"{bases} {self.describe((type(value), members))}"

        return self._label(value, module, name, details)

    def _function(self, function: Any) -> str:
        module = _module_of(function)
        # The DSL rewrites a function's code when it first traces it.
        code = getattr(function, "_original_code", function.__code__)
        name = f"{module}.{code.co_name}"
        inner = function
        while hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        is_fixed = self._is_fixed(module)
        if is_fixed and inner is not function and self._is_fixed(_module_of(inner)):
            return f"{name} of {_module_of(inner)}.{inner.__qualname__}"

        def details() -> str:
            cells = [_content_of(cell) for cell in function.__closure__ or ()]
            text = self.describe(
                (function.__qualname__, function.__defaults__, function.__kwdefaults__, cells)
            )
            if not is_fixed or inner is not function:
                text += self.describe(_attributes_of(function))
            if is_fixed:
                return text
            self._note_file(module, code.co_filename)
            return text + self._body(function, bytecode.read(code))

        return self._label(function, module, name, details)

    def _body(self, function: Any, code: bytecode.Code) -> str:
        self._names.update(code.names, code.texts)
        if "type" in code.uses or "__class__" in code.names:
            self._names.add("__init__")
        if peeks := _INTROSPECTION.intersection(code.names):
            raise UnsureError(min(peeks))
        scope, hints = function.__globals__, function.__annotations__
        found = [(it, scope[it], code.uses.get(it, ())) for it in code.names if it in scope]
        # An annotation may be text, and decides whether an argument is a constant.
        for dotted in re.findall(
            r"[\w.]+", " ".join(it for it in hints.values() if type(it) is str)
        ):
            name, *chain = dotted.split(".")
            found += [(name, scope[name], {tuple(chain)})] if name in scope else []
        found += [
            (it, vars(builtins)[it], code.uses[it])
            for it in code.names
            if it in code.uses and it in vars(builtins) and it not in scope
        ]
        for name, level, members, path, variable in code.imports:
            value = _imported(name, level, members, scope)
            for attribute in path:
                value = getattr(value, attribute, None)
            found.append((variable, value, code.uses.get(variable, ())))
        used = [f"{name}={self._as_used(value, chains)}" for name, value, chains in found]
        return f"{code.digest} {self.describe(hints)} {used}"

    def _as_used(self, value: Any, chains: Collection[tuple[str, ...]]) -> str:
        """Of a module, only what those chains of attributes lead to."""
        if not isinstance(value, types.ModuleType):
            is_uncalled = isinstance(value, type) and () not in chains
            return self._uncalled(value) if is_uncalled else self.describe(value)
        ends = []
        for chain in sorted(chains):
            end: Any = value
            for attribute in chain:
                if not isinstance(end, types.ModuleType) or end.__name__.partition(".")[0] in _PURE:
                    break
                if not self._is_trusted(end.__name__):
                    self._note_file(end.__name__, vars(end).get("__file__"))
                end = getattr(end, attribute, NotImplemented)
            ends.append((chain, end))
        return self.describe(ends)

    def _note_file(self, module: str, path: str | None) -> None:
        """The DSL reads a function's source again, and a name may be computed."""
        if path and path.endswith(".py") and path not in self._files:
            self._files[path] = module

    def parts(self) -> dict[str, str]:
        """All that has been described, by module."""
        while self._pending:
            while self._pending:
                module, label, details = self._pending.popleft()
                self._lines[module].append(f"{label}: {details()}")
            waiting, self.unnamed = self.unnamed, []
            for owner, name in waiting:
                if self.is_named(name):
                    text = f"{owner.__qualname__}.{name}: {self.describe(vars(owner)[name])}"
                    self._lines[_module_of(owner)].append(text)
                else:
                    self.unnamed.append((owner, name))
        parts = {part: "\n".join(lines) for part, lines in self._lines.items()}
        for path, module in self._files.items():
            parts[module] = f"{parts.get(module)} {digest_of(Path(path))}"
        if self._reads_environment:
            named = sorted(it for it in os.environ.items() if self.is_named(it[0]))
            parts["environment"] = repr(named)
        return parts

    def is_named(self, name: str) -> bool:
        return not self._names.isdisjoint(_spellings(name)) and name != "_"


@functools.lru_cache(maxsize=None)
def _spellings(name: str) -> list[str]:
    """Also its starts and ends, to which code may add the rest."""
    cuts = [at for at, letter in enumerate(name) if letter == "_" and at > 0]
    return [name, *(name[: at + 1] for at in cuts), *(name[at:] for at in cuts)]


def _attributes_of(function: Any) -> list[tuple[str, Any]]:
    return sorted(it for it in vars(function).items() if not _DSLS_NOTES.fullmatch(it[0]))


def _copy_of(held: Any) -> Any:
    """Of what a memoized function holds, without the links of a bounded cache."""
    if type(held) is dict:
        return [pair for pair in held.items() if type(pair[1]).__name__ != "_lru_list_elem"]
    return None if isinstance(held, type) and held.__module__ == "functools" else held


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def _imported(name: str, level: int, members: tuple[str, ...], scope: dict[str, Any]) -> Any:
    """What an import within a function would give."""
    try:
        return importlib.__import__(name, scope, None, members, level)
    except ImportError:
        return None
