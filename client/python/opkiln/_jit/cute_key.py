"""The key of a call of cute.compile, made before anything is traced, since that takes longest."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import os
import platform
import re
import sys
import typing
from types import FunctionType
from typing import Any, Mapping

from opkiln._jit.reach import Reach, UnsureError

# Any other has the DSL write, print or link something.
_VARIABLES = {
    "ARCH",
    "CACHE_DIR",
    "DISABLE_FILE_CACHING",
    "ENABLE_ASSERTIONS",
    "ENABLE_TVM_FFI",
    "LIBS",
}
_OPTIONS = {"EnableAssertions", "EnableTVMFFI", "GPUArch", "OptLevel", "PtxasOptions"}
# The parts of the DSL that ask the GPU or read files.
_IMPURE = re.compile(r"cutlass\..*(hardware_info|base_dsl\.runtime|BitCode)")


@functools.lru_cache(maxsize=None)
def _is_dsls(module: str) -> bool:
    return module.partition(".")[0] in ("cutlass", "tvm_ffi")


@functools.lru_cache(maxsize=None)
def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] not in ("cutlass", "opkiln", *sys.stdlib_module_names)


@functools.lru_cache(maxsize=1)
def _scopes(module_count: int) -> list[tuple[str, Mapping[str, Any]]]:
    """Those of the DSL's modules and classes, which stay the same until there is another import."""
    scopes = []
    for name in sorted(it for it in list(sys.modules) if it.startswith("cutlass.")):
        if not name.startswith("cutlass._mlir."):
            members = vars(sys.modules[name])
            classes = (it for it in members.values() if isinstance(it, type))
            scopes += [
                (name, members),
                *((it.__name__, vars(it)) for it in classes if it.__module__ == name),
            ]
    return scopes


def _patches() -> list[tuple[str, str, Any]]:
    """The functions that other packages have put into the DSL, as quack does."""
    return [
        (owner, name, member)
        for owner, scope in _scopes(len(sys.modules))
        for name, member in scope.items()
        if type(member) is FunctionType and _is_foreign(member.__globals__.get("__name__", ""))
        if not name.endswith("excepthook")  # It keeps the one that it has replaced.
    ]


def _converters() -> list[tuple[str, Any]]:
    """The code that other packages have given the DSL for taking a type apart, by its name."""
    adapters = sys.modules["cutlass.base_dsl.runtime.jit_arg_adapters"].JitArgAdapterRegistry
    nodes = sys.modules["cutlass.base_dsl.utils.tree_utils"]._node_types
    tables = [adapters.jit_arg_adapter_registry, adapters.lazy_jit_arg_adapter_registry]
    tables += [*adapters.scoped_jit_arg_adapter_registries.values()]
    found = [pair for table in tables for pair in table.items()]
    found += [(kind, code) for kind, node in nodes.items() for code in node[1:]]
    return [
        (kind if isinstance(kind, str) else _full_name(kind), code)
        for kind, code in found
        if _is_foreign(getattr(code, "__module__", ""))
    ]


def _full_name(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


class CallKey:
    """Raises UnsureError for a call whose kernel it cannot tell from all others."""

    def __init__(self, compile: Any, function: Any, arguments: tuple[Any, ...], named: Any) -> None:
        self.function, self._arguments, self._named = function, arguments, dict(named)
        self.holds_tensors = False
        self._devices: list[str] = []
        self._memories: dict[int, list[Any]] = {}
        self._settings = self._read_settings(compile, self._named.pop("options", None))
        self._converters = _converters()
        # A kernel's class usually works out its layouts, and keeps them, while it is traced.
        self.owner = getattr(function, "__self__", function)
        self._owners_attributes = dict(getattr(self.owner, "__dict__", {}))
        self.parts = self.describe()

    def _read_settings(self, compile: Any, options: Any) -> dict[str, str]:
        cutlass = sys.modules["cutlass"]
        compiler = sys.modules["cutlass.base_dsl.compiler"]
        for name in os.environ:
            if name.startswith("CUTE_DSL_") and name[len("CUTE_DSL_") :] not in _VARIABLES:
                raise UnsureError(f"the variable {name}")
        chosen = compile._compile_options.options
        if options:
            chosen = {
                **chosen,
                **_changed(compiler._parse_compile_options_from_str(options).options),
            }
        changed = {kind.__name__: option.value for kind, option in _changed(chosen).items()}
        if others := changed.keys() - _OPTIONS:
            raise UnsureError(f"the option {min(others)}")
        dsl = cutlass.cutlass_dsl.CuTeDSL._get_dsl()
        if not changed.get("EnableTVMFFI") and not dsl.envar.enable_tvm_ffi:
            raise UnsureError("no --enable-tvm-ffi")
        if dsl._trace_finalize_hooks or dsl._scoped_trace_finalize_hooks.get():
            raise UnsureError("a hook that runs after the trace")
        self.target = str(changed.get("GPUArch") or dsl.envar.arch)
        # Its libraries are loaded by their paths, and are no part of a kernel.
        settings = re.sub(r"shared_libs=[^;]*;", "", dsl.envar.cache_key_str())
        return {
            "options": f"{sorted(changed.items())} {options} {settings}",
            "target": f"{self.target} {dsl.envar.arch} {platform.machine()}",
            "the DSL": dsl.get_version().hexdigest(),
            "tvm-ffi": __import__("tvm_ffi").__version__,
            "Python": sys.implementation.cache_tag,
        }

    def _tensor(self, reach: Reach, tensor: Any) -> str:
        """As the DSL sees it: without its address, and without the extents that are dynamic."""
        self.holds_tensors = True
        handle = getattr(tensor, "_tvm_ffi_tensor", None)
        device = "" if handle is None else str(handle.device)
        self._devices += [device] * (device not in self._devices)
        with sys.modules["cutlass._mlir.ir"].Context(), sys.modules[
            "cutlass._mlir.ir"
        ].Location.unknown():
            layout = str(tensor.mlir_type)
        kinds = tensor.element_type, tensor._assumed_align, tensor._use_32bit_stride
        place = device.partition(":")[0], self._devices.index(device), handle and str(handle.dtype)
        return reach.describe((layout, kinds, place))

    def _known(self, reach: Reach, value: Any) -> str | None:
        kind = type(value)
        named = value if isinstance(value, (type, FunctionType)) else kind
        name = _full_name(named)
        if _IMPURE.match(name):
            raise UnsureError(name)
        self._types.update(map(_full_name, kind.__mro__ if self._converters else ()))
        if name == "cutlass.cute.runtime._Tensor" and named is kind:
            return self._tensor(reach, value)
        if name == "torch.dtype" and named is kind:
            return repr(value)
        # Those stand only in annotations and tests of types, and a stream is no constant.
        if name in ("torch.Tensor", "torch.dtype") and named is value:
            return name
        if name.startswith("cuda.bindings.") and (
            isinstance(value, type) or kind.__name__ == "CUstream"
        ):
            return f"{name} {named is value}"
        return None

    def _without_dynamic_numbers(self) -> Any:
        """The value of an argument such as a length never reaches the trace."""
        numeric = sys.modules["cutlass"].Numeric
        signature = inspect.signature(self.function)
        try:
            given = dict(signature.bind(*self._arguments, **self._named).arguments)
        except TypeError as error:
            raise UnsureError(f"arguments that its function does not name ({error})") from None
        for name, value in given.items():
            hint = signature.parameters[name].annotation
            is_union = typing.get_origin(hint) in (typing.Union, type(hint))
            kinds = (
                [it for it in typing.get_args(hint) if it is not type(None)] if is_union else [hint]
            )
            is_dynamic = all(isinstance(it, type) and issubclass(it, numeric) for it in kinds)
            if is_dynamic and isinstance(value, (int, float, numeric)):
                given[name] = ("dynamic", type(value))
        return given

    def describe(self) -> dict[str, str]:
        """As things are now, but for the owner's own attributes."""
        reach = Reach(self._known, _is_dsls, self._memories)
        reach.attributes[id(self.owner)] = self._owners_attributes
        # The DSL itself may copy a dataclass or a tuple through its constructor.
        if not dataclasses.is_dataclass(self.owner) and not isinstance(self.owner, (tuple, type)):
            reach.constructed = set(type(self.owner).__mro__[:-1])
        self._types: set[str] = set()
        arguments = reach.describe((self.function, self._without_dynamic_numbers()))
        patches = reach.describe(_patches())
        # A converter counts once an object of its type is reached, and may reach others.
        reached, waiting = reach.parts(), self._converters
        while due := [
            it for it in waiting if it[0] in self._types or it[0].startswith("builtins.")
        ]:
            patches += reach.describe(due)
            reached, waiting = reach.parts(), [it for it in waiting if it not in due]
        parts = {**reached, **self._settings, "arguments": arguments, "patches": patches}
        self.reach, self.foreign_modules = reach, set(filter(_is_foreign, reached))
        return {name: hashlib.sha256(os.fsencode(it)).hexdigest() for name, it in parts.items()}

    def has_owner_changed(self) -> bool:
        now, before = getattr(self.owner, "__dict__", {}), self._owners_attributes
        is_function = isinstance(self.owner, FunctionType)
        return not is_function and (
            now.keys() != before.keys() or any(now[it] is not before[it] for it in now)
        )


def _changed(options: dict[Any, Any]) -> dict[Any, Any]:
    usual = sys.modules["cutlass.base_dsl.compiler"].CompileOptions().options
    return {kind: it for kind, it in options.items() if it.value != usual[kind].value}
