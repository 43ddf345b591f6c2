"""What load_op returns. Pickles name Op and Function, so those keep their names and arguments."""

from __future__ import annotations

import os
import sys

from . import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from inspect import Signature
    from typing import Any


class Function(_native.Function):
    def __new__(cls, op: Op, name: str, cooperative: bool = False, cluster: Any = None) -> Function:
        self = super().__new__(cls, op.__handle__, name, cooperative, cluster)
        self.__name__ = self.__qualname__ = name
        self._arguments = (op, name, cooperative, cluster)
        return self

    _arguments: tuple[Op, str, bool, Any]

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
            from .torch._traced import Kernel

            return Kernel(self, cooperative, cluster)  # type: ignore[return-value]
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
        # No dict, since torch.compile would not see what is added to one while it traces.
        self.__bound__ = type(sys)("functions")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """help() lists the functions of a module, but torch.compile cannot index one."""
        compiler = sys.modules.get("torch.compiler")
        is_compiling = compiler is not None and getattr(compiler, "is_compiling", bool)()
        return Op if is_compiling else type(sys)

    def __getitem__(self, name: str) -> Function:
        if complaint := _bind(self, name):
            raise KeyError(complaint)
        return getattr(self.__bound__, "bound_" + name)  # type: ignore[no-any-return]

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


def _bind(op: Op, name: str) -> str:
    """Says what is wrong, if the op has no such function."""
    try:
        if f"bound_{name}" not in vars(op.__bound__):
            setattr(op.__bound__, f"bound_{name}", Function(op, name))
    except ValueError as error:
        return str(error)
    return ""


def _is_traced() -> bool:
    return False


# torch.compile runs the first of these as it is, and reads another function in place of the second.
_bind._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_traced._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]
_native_launch = _native.Launch.__call__


def _call(self: Function, /, *arguments: Any, **keywords: Any) -> Any:
    if not _is_traced():
        return _native.Function.__call__(self, *arguments, **keywords)
    from .torch._traced import Kernel

    return Kernel(self).call(None, arguments, keywords)


def _configure(self: Function, configuration: tuple[Any, ...]) -> Any:
    if not _is_traced():
        return _native.Function.__getitem__(self, configuration)
    from .torch._traced import Kernel

    return Kernel(self)[configuration]


def _launch(self: _native.Launch, /, *arguments: Any, **keywords: Any) -> Any:
    if not _is_traced():
        return _native_launch(self, *arguments, **keywords)
    return _configure(*self._parts)(*arguments, **keywords)


# torch.compile can follow these, where it cannot follow native code.
_native.show_method(Function, "__call__", _call)
_native.show_method(Function, "__getitem__", _configure)
_native.show_method(_native.Launch, "__call__", _launch)
_native.show_method(_native.Launch, "__reduce__", lambda self: (_configure, self._parts))
