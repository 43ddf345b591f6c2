"""Decides which imports are ours. It is loaded by its path, and imports opkiln only at need."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The hook that loads this file has loaded the table before it.
table: Any = None

# The patchers that have met a version which they do not recognise.
_disabled: set[str] = set()


def find_spec(hook: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    def find_theirs(wanted: str = name) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(hook) + 1 :]:
            spec = finder.find_spec(wanted, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None

    if name == "opkiln":
        # The stand-ins are private to one release, so another that is installed here will not do.
        return spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
    if name.startswith("colossal") and "_frameworks.colossalai" in _disabled:
        return None
    if name in table.PATCHED:
        spec = find_theirs()
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec
    if name in ("colossalai._C", table.METASEQ_KERNELS):
        # An install without binaries may lack the folder that would hold them.
        return find_theirs() or ModuleSpec(name, None, is_package=True)
    if name == "fused_dense_cuda" and "metaseq" in sys.modules and not _is_on_rocm():
        # metaseq wants Megatron's module. Everyone else means apex's, which has other functions.
        return find_theirs() or _ours(name, "weight_gradient")
    if name == "apex" and hook.serves_apex and not _is_on_rocm():
        spec = find_theirs()
        return spec if _is_meant_as_apex(spec) else _ours(name, "apex.__init__")
    if name == "cpu_adam":
        # Anyone may have a module of this name. It is ColossalAI's until that moved it into _C.
        colossalai = find_theirs("colossalai")
        if colossalai is None or has_folder(colossalai, "_C"):
            return None
    stand_in = table.CPU_MODULES.get(name) or (
        None if _is_on_rocm() else table.GPU_MODULES.get(name)
    )
    return _choose(name, stand_in, find_theirs(), path) if stand_in else None


def _choose(name: str, stand_in: str, theirs: ModuleSpec | None, path: Any) -> ModuleSpec | None:
    """Ours where the sources are upstream's, or where there is nothing else that loads."""
    is_binary = theirs is not None and isinstance(theirs.loader, ExtensionFileLoader)
    if theirs and not is_binary and (theirs.origin or _holds_modules(theirs)):
        return theirs
    from opkiln._frameworks import colossalai, recognition

    ours = _ours(name, stand_in)
    if name.startswith(("colossal", "cpu_adam")):
        files = colossalai.kernel_files()
    elif path:
        files = recognition.files_in(path)
    else:
        # A fork may try the import first, and build its sources only if that fails.
        files = [] if theirs else recognition.files_near_importer()
    if sources := recognition.sources_among(files, stand_in):
        return theirs if recognition.is_edited(stand_in, sources, files) else ours
    if theirs is None or not is_binary:
        return ours
    from opkiln._frameworks.binaries import BinaryLoader

    loader: Any = BinaryLoader(theirs, ours)
    return ModuleSpec(name, loader, origin=theirs.origin)


def _holds_modules(namespace: ModuleSpec) -> bool:
    import pkgutil

    return any(pkgutil.iter_modules(namespace.submodule_search_locations))


def _is_meant_as_apex(spec: ModuleSpec | None) -> bool:
    """A clone of the repository is no package, and PyPI's apex is a web toolkit."""
    if spec is None or spec.origin is None:
        return has_folder(spec, "normalization")
    return not os.path.exists(os.path.join(os.path.dirname(spec.origin), "lib", "libapex.py"))


def has_folder(package: ModuleSpec | None, name: str) -> bool:
    folders = package.submodule_search_locations if package else None
    return any(os.path.isdir(os.path.join(folder, name)) for folder in folders or ())


def _ours(name: str, stand_in: str) -> ModuleSpec:
    file = os.path.join(_PACKAGE, "_frameworks", *stand_in.split(".")) + ".py"
    spec = spec_from_file_location(name, file)
    assert spec is not None
    spec.loader_state = stand_in
    return spec


def _is_on_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


def _patch(module: ModuleType) -> None:
    for patcher, functions in table.PATCHERS.items():
        if patcher in _disabled or module.__name__ not in functions:
            continue
        try:
            patch = getattr(
                importlib.import_module(f"opkiln.{patcher}"), functions[module.__name__]
            )
            patch(module)
        except Exception as error:
            _disabled.add(patcher)
            warnings.warn(
                f"opkiln does not recognise this version of {module.__name__} ({error}), and leaves"
                " it to build its own code. Try a newer opkiln.",
                stacklevel=1,
            )
