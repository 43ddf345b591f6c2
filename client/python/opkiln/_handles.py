"""What load_op returns. Pickles name Op and Function, so those keep their names and arguments."""

from __future__ import annotations

import os
import sys
from _weakref import ref

from . import _native
from ._tracing import traced_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from inspect import Signature
    from typing import Any

_numbers = iter(range(sys.maxsize))


class Function(_native.Function):
    def __new__(cls, op: Op, name: str, cooperative: bool = False, cluster: Any = None) -> Function:
        self = super().__new__(cls, op.__handle__, name, cooperative, cluster)
        self.__name__ = self.__qualname__ = name
        self._arguments = (op, name, cooperative, cluster)
        self._as_constants = (op.__traced__, name, cooperative, cluster)
        return self

    _arguments: tuple[Op, str, bool, Any]
    _as_constants: tuple[str, str, bool, Any]

    def __getattr__(self, name: str) -> Signature:
        # As a property it would hide the signature of the class from inspect.
        if name != "__signature__":
            raise AttributeError(f"function {self.__name__} has no attribute {name!r}")
        from ._help import signature

        return signature(self)

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        from ._help import help_text

        return help_text(self)

    def __get__(self, instance: object, owner: object = None) -> Function:
        """Makes help() and inspect see a routine."""
        return self

    def options(self, *, cooperative: bool = False, cluster: Any = None) -> Function:
        """This kernel, to be launched cooperatively or in clusters of that many blocks."""
        if _is_traced():
            return _stand_in(*self._as_constants[:2], cooperative, cluster)  # type: ignore[no-any-return]
        self._require("a kernel", "kernel", "template")
        return Function(self._arguments[0], self.__name__, cooperative, cluster)

    def get(self, *, gpu: int | None = None) -> Any:
        """This variable's value once the GPU has done its work: a number, or else bytes."""
        self._require("a variable", "variable", "constant")
        return self._read(gpu)

    def set(self, value: Any, *, gpu: int | None = None) -> None:
        """Give this variable a value, once the GPU has done its work."""
        self._require("a variable", "variable", "constant")
        self._write(value, gpu)

    def _require(self, what: str, *kinds: str) -> None:
        if self._describe()[0] not in kinds:
            raise TypeError(f"{self.__name__} is not {what}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, self._arguments

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def __repr__(self) -> str:
        return f"<opkiln function {self.__name__}>"


# Every attribute of its own has two underscores, which C++ reserves, so none can hide a function.
class Op:
    def __init__(
        self,
        op: bytes,
        source: bytes | None,
        defines: dict[bytes, bytes],
        include_dirs: list[bytes],
        flags: list[bytes],
        directory: bytes = b"",
    ) -> None:
        spec = (op, source, defines, include_dirs, flags)
        # A pickle may come from a machine with other folders.
        directory = directory if directory and os.path.isdir(directory) else b""
        self.__handle__, self.__name__, self.__all__, directory = _native.load(*spec, directory)
        self.__doc__ = "An op that opkiln has loaded."
        self.__arguments = (*spec, directory)
        self.__bound__: dict[str, Function] = {}
        self.__traced__ = name = f"{self.__name__} {next(_numbers)}"
        names = traced_names  # At exit, the module's globals may go first.
        names[name] = ref(self, lambda _: names.pop(name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """help() lists the functions of a module, but torch.compile cannot index one."""
        asker = sys._getframe().f_back
        is_torch = asker is not None and asker.f_globals.get("__name__", "").startswith("torch.")
        return Op if is_torch else type(sys)

    def __getitem__(self, name: str) -> Function:
        if _is_traced():
            if complaint := _complaint(self.__traced__, name):
                raise KeyError(complaint)
            return _stand_in(self.__traced__, name)  # type: ignore[no-any-return]
        if name not in self.__bound__:
            try:
                self.__bound__[name] = Function(self, name)
            except ValueError as error:
                raise KeyError(str(error)) from None
        return self.__bound__[name]

    def __getattr__(self, name: str) -> Function:
        try:
            function = self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None
        if not _is_traced():
            self.__dict__[name] = function
        return function

    def __dir__(self) -> list[str]:
        return self.__all__

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, self.__arguments

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __repr__(self) -> str:
        return f"<opkiln op {self.__name__}>"


def _complaint(traced_name: str, name: str) -> str:
    try:
        traced_names[traced_name]()[name]
    except KeyError as error:
        return str(error.args[0])
    return ""


def _is_recent_torch() -> bool:
    return bool(sys.modules["torch"].__version__ >= "2.6")


def _is_traced() -> bool:
    return False


# torch.compile runs the first two as they are, and reads another function in place of the third.
_complaint._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_recent_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_traced._torchdynamo_inline = lambda: _is_recent_torch()  # type: ignore[attr-defined]
_native_launch = _native.Launch.__call__


def _stand_in(*constants: Any) -> Any:
    from opkiln._tracing.calls import StandIn

    return StandIn(*constants)


def _call(self: Function, /, *arguments: Any, **keywords: Any) -> Any:
    if _is_traced():
        return _stand_in(*self._as_constants)(*arguments, **keywords)
    return _native.Function.__call__(self, *arguments, **keywords)


def _configure(self: Function, configuration: tuple[Any, ...]) -> Any:
    if _is_traced():
        return _stand_in(*self._as_constants)[configuration]
    return _native.Function.__getitem__(self, configuration)


def _launch(self: _native.Launch, /, *arguments: Any, **keywords: Any) -> Any:
    if _is_traced():
        return _configure(*self._parts)(*arguments, **keywords)
    return _native_launch(self, *arguments, **keywords)


# torch.compile can follow these, where it cannot follow native code.
_native.show_method(Function, "__call__", _call)
_native.show_method(Function, "__getitem__", _configure)
_native.show_method(_native.Launch, "__call__", _launch)
_native.show_method(_native.Launch, "__reduce__", lambda self: (_configure, self._parts))
