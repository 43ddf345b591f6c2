"""Every interpreter pays for this file at its start, so it only waits for a name that matters."""

import os
import sys


def _load(name: str) -> "Any":  # type: ignore[name-defined]  # noqa: F821
    """By its path, since this interpreter may not have opkiln installed."""
    module = type(sys)(f"_opkiln_{name}")
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    module.__file__ = os.path.join(package, "_hooks", f"{name}.py")
    # importlib.machinery has the same class, but costs a millisecond to import.
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    loader(module.__name__, module.__file__).exec_module(module)
    return module


class Hook:
    def __init__(self) -> None:
        self.serves_apex = False
        self._table = _load("table")
        self._finder = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._table.WATCHED:
            return None
        if self._finder is None:
            finder = _load("finder")
            finder.table, self._finder = self._table, finder
        return self._finder.find_spec(self, name, path, target)


hook = Hook()


def install(apex: bool) -> None:
    if "_OPKILN_INSTALLING" in os.environ:  # A build must see the environment as it is.
        return
    hook.serves_apex |= apex
    if hook not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, hook)  # type: ignore[arg-type]
