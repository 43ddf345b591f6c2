"""Kernels of NVIDIA's CuTe DSL, as the objects that it exports and loads."""

from __future__ import annotations

import functools
import inspect
import json
import platform
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any, Callable

from opkiln._jit import tripwires
from opkiln._jit.cute_key import CallKey
from opkiln._jit.reach import UnsureError
from opkiln._jit.store import JitRecord, trace

_SYMBOL = "func"  # As flash-attn and quack name it, whose own exports are then the same record.
_ANY_CPU = {"x86_64": "x86-64"}.get(platform.machine(), "generic")
_REPLAY = "_opkiln_replay"
_latest = threading.local()


def _record(parts: dict[str, str], name: str, export: dict[str, Any]) -> JitRecord:
    toolchain = f"CuTe DSL {sys.modules['cutlass'].__version__}"
    parts = {**parts, "export": repr(sorted(export.items()))}
    return JitRecord("cute", name, toolchain, [], named_key=parts)


def _exported(compiled: Any, export: dict[str, Any]) -> bytes:
    """By itself the DSL exports for this very CPU."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        type(compiled).export_to_c(compiled, str(path), **{"host_cpu": _ANY_CPU, **export})
        return path.read_bytes()


class _Exporter:
    """Libraries export what they have compiled, for caches of their own."""

    def __init__(self, key: CallKey) -> None:
        self._make_record = functools.partial(_record, key.parts, _name_of(key.function))
        self._target = key.target

    def export(
        self,
        compiled: Callable[[], Any],
        object_file_path: Any,
        function_name: Any = None,
        **options: Any,
    ) -> None:
        if not str(object_file_path).endswith(".o"):
            kernel = compiled()
            type(kernel).export_to_c(kernel, object_file_path, function_name, **options)
            return
        export = {"function_name": function_name, **options}
        record = self._make_record(export)
        files = record.find(takes_lock=False)
        files = files or record.keep({"kernel.o": _exported(compiled(), export)}, self._target)
        Path(object_file_path).write_bytes(files["kernel.o"])


class CachedKernel:
    """It is called and exported as what cute.compile returns. For all else it compiles that."""

    def __init__(self, files: dict[str, bytes], key: CallKey, compile: Callable[[], Any]) -> None:
        self._compile = functools.lru_cache(maxsize=None)(compile)
        self.export_to_c = functools.partial(_Exporter(key).export, self._compile)
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            Path(file.name).write_bytes(files["kernel.o"])
            module = sys.modules["cutlass.cute"].runtime.load_module(file.name, enable_tvm_ffi=True)
        self._function = self._call = module[_SYMBOL]
        if names := json.loads(files["call.json"])["wrapper"]:
            wrapper = _with_defaults(names, key)
            self._call = _wrappers().make_kwargs_wrapper(self._function, **wrapper)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._call(*arguments, **named)

    def __tvm_ffi_object__(self) -> Any:
        return self._function

    def to(self, device: Any = None) -> CachedKernel:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.endswith(("ptx__", "cubin__", "mlir__", "sass__")):
            raise AttributeError(name)
        return getattr(self._compile(), name)


def _refuse_to_compile() -> None:
    raise AttributeError(
        "this kernel is from opkiln's cache and was compiled for real tensors, so it can only be"
        " called and exported. Compile it for fake tensors, or set CUTE_DSL_NO_CACHE=1."
    )


@functools.lru_cache(maxsize=None)
def _untraced_class(kind: type) -> type:
    """Its objects lack what a trace would have left in them, until anyone looks."""

    def trace_first(self: Any) -> Any:
        object.__setattr__(self, "__class__", kind)
        vars(self).pop(_REPLAY)(self)
        return self

    members = {
        "__slots__": (),
        "__getattribute__": lambda self, name: getattr(trace_first(self), name),
        "__setattr__": lambda self, name, value: setattr(trace_first(self), name, value),
    }
    return type(kind)(kind.__name__, (kind,), members)


def _wrappers() -> Any:
    return __import__("tvm_ffi.utils.kwargs_wrapper", fromlist=["make_kwargs_wrapper"])


@functools.lru_cache(maxsize=None)
def _note_wrappers() -> None:
    """The DSL gives a kernel's parameters names and defaults, which no export has."""
    theirs = _wrappers().make_kwargs_wrapper

    @functools.wraps(theirs)
    def note(*arguments: Any, **options: Any) -> Any:
        _latest.wrapper = options
        return theirs(*arguments, **options)

    _wrappers().make_kwargs_wrapper = note


def _with_defaults(names: dict[str, Any], key: CallKey) -> dict[str, Any]:
    """A default may be any object, so a record holds none."""
    parameters = inspect.signature(key.function).parameters.values()
    defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
    return {
        **names,
        "arg_defaults": tuple(defaults[it] for it in names["arg_names"] if it in defaults),
        "kwonly_defaults": {it: defaults[it] for it in names["kwonly_names"] if it in defaults},
    }


def _files_of(compiled: Any, key: CallKey, wrapper: dict[str, Any]) -> dict[str, bytes]:
    if compiled.execution_args.args_require_tvm_ffi_conversion:
        raise UnsureError("arguments that are converted at each call")
    if compiled.engine is None:
        raise UnsureError("a target that this machine does not run")
    names = {it: wrapper[it] for it in wrapper if not it.endswith("_defaults")}
    if wrapper and _with_defaults(names, key) != wrapper:
        raise UnsureError("default arguments that are not its function's")
    if changed := [it for it, text in key.describe().items() if key.parts.get(it) != text]:
        raise UnsureError(f"a trace that changes something in {changed[0]}")
    call = {"wrapper": names, "changes_owner": key.has_owner_changed()}
    return {
        "kernel.o": _exported(compiled, {"function_name": _SYMBOL}),
        "call.json": json.dumps(call).encode(),
    }


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _from_cache(
    files: dict[str, bytes], key: CallKey, compile: Callable[[Any], Any]
) -> CachedKernel:
    # Keeping real tensors would keep their memory.
    later = _refuse_to_compile if key.holds_tensors else functools.partial(compile, key.function)
    kernel = CachedKernel(files, key, later)
    if json.loads(files["call.json"])["changes_owner"]:
        method = getattr(key.function, "__func__", None)
        vars(key.owner)[_REPLAY] = lambda owner: compile(method.__get__(owner) if method else owner)
        object.__setattr__(key.owner, "__class__", _untraced_class(key.owner.__class__))
    return kernel


def _compile_once(key: CallKey, compile: Callable[[Any], Any]) -> Any:
    name = _name_of(key.function)
    record = _record(key.parts, name, {"function_name": _SYMBOL})
    if (files := record.find()) is not None and "call.json" in files:
        try:
            return _from_cache(files, key, compile)
        except Exception as error:
            trace(f"the cached CuTe kernel {name} does not load: {error}")
    try:
        _note_wrappers()
        _latest.wrapper = {}
        members = tripwires.watching_members(key.reach.unnamed)
        with members as used, tripwires.watching_variables(key.foreign_modules) as variables:
            compiled = compile(key.function)
        try:
            if used := used + [it for it in variables if not key.reach.is_named(it)]:
                raise UnsureError(f"a use of {used[0]} by a computed name")
            record.keep(_files_of(compiled, key, _latest.wrapper), key.target)
        except Exception as what:  # The DSL cannot export all that it can compile.
            trace(f"the CuTe kernel {name} is not cached, since it has {what}")
        else:
            compiled.export_to_c = functools.partial(_Exporter(key).export, lambda: compiled)
        return compiled
    finally:
        record.release_lock()


def patch_compile(module: Any) -> None:
    compiler = type(module.compile)
    theirs = compiler.__call__
    provider = __import__("cutlass.cutlass_dsl.tvm_ffi_provider", fromlist=["_"])
    if (
        "host_cpu"
        not in inspect.signature(provider.TVMFFIJitCompiledFunctionBase.export_to_c).parameters
    ):
        raise LookupError("it cannot export a kernel for another CPU")

    @functools.wraps(theirs)
    def compile_once(self: Any, function: Any = None, *arguments: Any, **named: Any) -> Any:
        def compile(function: Any) -> Any:
            return theirs(self, function, *arguments, **named)

        try:
            key = CallKey(self, function, arguments, named)
        except (UnsureError, RecursionError) as what:
            trace(f"the CuTe kernel {_name_of(function)} is not cached, since it has {what}")
            return compile(function)
        except Exception as error:
            text = f"opkiln does not recognise this use of the CuTe DSL ({error!r})"
            warnings.warn(f"{text}, and leaves it to compile.", stacklevel=1)
            return compile(function)
        return _compile_once(key, compile)

    compiler.__call__ = compile_once
