from typing import Any, Callable, TypeVar

_F = TypeVar("_F", bound=Function)

VERSION: str

class Error(RuntimeError): ...

class Function:
    __name__: str
    def __new__(cls: type[_F], handle: object, name: str) -> _F: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]: ...
    def _describe(self) -> tuple[str, bool, list[tuple[Any, ...]] | None, str]: ...

class Roster:
    def __new__(cls, groups: object, state: object, keys: tuple[str, ...]) -> Roster: ...
    def confirm(
        self,
        groups: object,
        state: object,
        writes_grads: bool,
        wanted: list[tuple[bytes, tuple[str, ...]]],
        /,
    ) -> tuple[bytes, list[dict[str, Any]]] | None: ...

def load(
    op: bytes,
    source: bytes | None,
    defines: dict[bytes, bytes],
    include_dirs: list[bytes],
    flags: list[bytes],
    /,
) -> tuple[object, str, list[str]]: ...
def extension(
    fields: dict[str, Any], refused: list[bytes], in_memory: bool, with_warnings: bool, /
) -> tuple[bytes, str, int]: ...
def are_plain_floats(tensors: tuple[Any, ...], /) -> bool: ...
def try_row_call(rules: tuple[Any, ...], get_function: Any, /, *arguments: Any) -> Any: ...
def private_folder() -> bytes: ...
