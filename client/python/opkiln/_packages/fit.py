"""Whether each package's libraries were built for the torch and the CUDA that are here."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Collection

from opkiln._packages.installed import UNREADABLE, Package, installed_packages, normal_name
from opkiln._system.library import Library
from opkiln._system.torch_build import find_torch

_TORCH_LIBRARY = re.compile(r"lib(c10|torch)(_(cpu|python|hip|xpu|cuda(_cu|_cpp)?))?\.so")
# A function, variable, virtual table or type of torch's namespaces, or a part of its C interface.
_TORCH_SYMBOL = re.compile(
    r"_Z(T[VIS]|TH|TW)?N[KRO]*(2at|3c10|5torch|6caffe2)|aoti_torch_|torch_|(_Z\d+)?THP"
)
# The driver's libraries are left out: a login node has none, and no rebuild brings them.
_CUDA_LIBRARY = re.compile(
    r"(lib(cudart|cublas|cublasLt|cufft|curand|cusolver|cusparse|cudnn|cupti|nvrtc|nvJitLink"
    r"|nvjpeg|nvToolsExt|nccl|npp[a-z]+))\.so\.[\d.]+"
)
# NVIDIA's own packages only provide. What they need is for their users to bring.
_PROVIDER = re.compile(r"(nvidia|cuda)[-_]", re.IGNORECASE)


def _needs(library: Library, pattern: re.Pattern[str]) -> list[str]:
    return list(filter(pattern.fullmatch, library.needed))


class _Environment:
    def __init__(self, packages: list[Package]) -> None:
        self.torch = find_torch()
        self._libraries = [library for package in packages for library in package.libraries]
        # Packages load each other's libraries by path, so any of them may be there when needed.
        self._names = {library.name for library in self._libraries}
        self._folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), f"{sys.prefix}/lib"]
        self._folders += [str(self.torch.folder / "lib")] if self.torch else []

    @functools.cached_property
    def _torch_symbols(self) -> set[str]:
        symbols: set[str] = set()
        for path in self.torch.folder.glob("lib/*.so") if self.torch else ():
            with contextlib.suppress(*UNREADABLE):
                symbols |= Library(str(path)).symbols(defined=True)
        return symbols

    @functools.cached_property
    def _extension_symbols(self) -> set[str]:
        """Extensions define names in torch's namespaces too, and use each other's."""
        symbols: set[str] = set()
        for library in self._libraries:
            if _needs(library, _TORCH_LIBRARY):
                with contextlib.suppress(*UNREADABLE):
                    symbols |= library.symbols(defined=True)
        return symbols

    def _has(self, name: str, user: Library) -> bool:
        return name in self._names or user.finds(name, self._folders)

    def _torch_fault(self, library: Library) -> str | None:
        needed = _needs(library, _TORCH_LIBRARY)
        if self.torch is None or not needed:
            return None
        lacking = [name for name in needed if not self._has(name, library)]
        if not lacking:
            wanted = set(filter(_TORCH_SYMBOL.match, library.symbols(defined=False)))
            wanted -= self._torch_symbols
            lacking = sorted(wanted and wanted - self._extension_symbols)
        if not lacking:
            return None
        more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        return (
            f"was built for another torch: {library.name} needs {min(lacking, key=len)}{more},"
            f" which torch {self.torch.version} does not have"
        )

    def _cuda_fault(self, library: Library) -> str | None:
        for name in _needs(library, _CUDA_LIBRARY):
            if self._has(name, library):
                continue
            stem = name.partition(".so.")[0]
            others = sorted(each for each in self._names if each.startswith(f"{stem}.so."))
            # With no version of it here, this is a GPU part that its package does without.
            if others or (self.torch and _needs(library, _TORCH_LIBRARY)):
                instead = f"this environment has {others[0]}" if others else "it is not installed"
                return f"was built for another CUDA: {library.name} needs {name}, and {instead}"
        return None

    def fault(self, library: Library) -> str | None:
        with contextlib.suppress(*UNREADABLE):
            return self._torch_fault(library) or self._cuda_fault(library)
        return None


def _fault_of(libraries: list[Library], environment: _Environment) -> str | None:
    """Libraries whose paths differ only in numbers are variants, of which the package loads one."""
    variants: dict[str, list[Library]] = {}
    for library in libraries:
        variants.setdefault(re.sub(r"\d+", "", library.path), []).append(library)
    has_cuda = environment.torch is not None and environment.torch.cuda is not None
    # With builds named for each torch, or for each version of a device's runtime, it may load none.
    optional = re.compile(rf"(torch|rocm|hip|xpu{'' if has_cuda else '|cuda'})_?\d")
    for group in variants.values():
        if len(group) > 1 and optional.search(group[0].name):
            continue
        if all(map(environment.fault, group)):
            return environment.fault(group[-1])
    return None


def misfits(names: Collection[str]) -> dict[str, str]:
    """Those of the packages with these normal names that do not fit, each with its fault."""
    packages = installed_packages()
    environment = _Environment(packages)
    faults = {
        name: _fault_of(package.libraries, environment)
        for package in packages
        if (name := normal_name(package.name)) in names and not _PROVIDER.match(name)
    }
    return {name: fault for name, fault in faults.items() if fault and name != "torch"}


def _remedy(package: Package) -> str:
    if package.name == "torch":
        return "Install a torch whose CUDA version supports this GPU."
    return f"Run `opkiln repair {package.name}`, which builds it again from its source."


def _targets(libraries: list[Library]) -> list[str]:
    targets: set[str] = set()
    try:
        for library in libraries:
            targets |= library.targets()
    except UNREADABLE:
        return []  # What could not be read may be the code that fits.
    return sorted(targets, key=lambda name: (name[0], len(name.rstrip("af")), name))


def examine_packages(settled: Collection[str], with_targets: bool) -> list[dict[str, Any]]:
    """An entry for each package that uses torch or CUDA in files other than `settled`."""
    packages = installed_packages()
    environment = _Environment(packages)
    report = []
    for package in packages:
        libraries = [
            library
            for library in package.libraries
            if library.path not in settled
            and (
                library.has_device_code
                or _needs(library, _TORCH_LIBRARY)
                or _needs(library, _CUDA_LIBRARY)
            )
        ]
        if libraries and not _PROVIDER.match(package.name):
            entry = {
                "name": package.name,
                "version": package.version,
                "fault": None if package.name == "torch" else _fault_of(libraries, environment),
                "targets": _targets(libraries) if with_targets else [],
                "remedy": _remedy(package),
            }
            report.append(entry)
    return report
