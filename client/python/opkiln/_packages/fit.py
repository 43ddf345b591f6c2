"""Whether libraries were built for the torch, the CUDA and the GPUs that are here."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any, Collection, Iterable, Sequence

from opkiln import _native
from opkiln._packages.installed import distributions, fields
from opkiln._packages.library import Library
from opkiln._system.environment import Environment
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
PROVIDER = re.compile(r"(nvidia|cuda)[-_]", re.IGNORECASE)


def _needs(library: Library, pattern: re.Pattern[str]) -> list[str]:
    return list(filter(pattern.fullmatch, library.needed))


def needs_torch(library: Library) -> bool:
    return bool(_needs(library, _TORCH_LIBRARY))


def _symbols_of(libraries: Iterable[Library | Path]) -> set[str]:
    symbols: set[str] = set()
    for each in libraries:
        with contextlib.suppress(OSError, ValueError):
            symbols |= (each if isinstance(each, Library) else Library(each)).symbols(defined=True)
    return symbols


class Fit:
    """Judges libraries against the packages in some import folders."""

    def __init__(self, environment: Environment, paths: Sequence[str]) -> None:
        self._abi, self._paths = environment.abi, paths
        self.torch = find_torch(paths)
        self._folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        self._folders += [f"{environment.prefix}/lib"]
        self._folders += [str(self.torch.folder / "lib")] if self.torch else []

    @functools.cached_property
    def _libraries(self) -> list[Library]:
        packages = distributions(self._paths).values()
        return [library for package in packages for library in package.libraries(self._abi)]

    @functools.cached_property
    def _names(self) -> set[str]:
        """Packages load each other's libraries by path, so any of them may be there when needed."""
        return {library.name for library in self._libraries}

    @functools.cached_property
    def _torch_symbols(self) -> set[str]:
        return _symbols_of(self.torch.folder.glob("lib/*.so") if self.torch else ())

    @functools.cached_property
    def _extension_symbols(self) -> set[str]:
        """Extensions define names in torch's namespaces too, and use each other's."""
        return _symbols_of(each for each in self._libraries if needs_torch(each))

    def _has(self, name: str, user: Library) -> bool:
        return user.finds(name, self._folders) or name in self._names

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
            if others or (self.torch and needs_torch(library)):
                instead = f"this environment has {others[0]}" if others else "it is not installed"
                return f"was built for another CUDA: {library.name} needs {name}, and {instead}"
        return None

    def _library_fault(self, library: Library) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return self._torch_fault(library) or self._cuda_fault(library)
        return None

    def fault(self, libraries: Sequence[Library]) -> str | None:
        """Of one package. It loads only one of the libraries whose paths differ only in numbers."""
        variants: dict[str, list[Library]] = {}
        for library in libraries:
            variants.setdefault(re.sub(r"\d+", "", library.path), []).append(library)
        has_cuda = self.torch is not None and self.torch.cuda is not None
        # Of builds that are named for each torch or each device's runtime, it may load none.
        optional = re.compile(rf"(torch|rocm|hip|xpu{'' if has_cuda else '|cuda'})_?\d")
        for group in variants.values():
            is_optional = len(group) > 1 and optional.search(group[0].name)
            if not is_optional and all(map(self._library_fault, group)):
                return self._library_fault(group[-1])
        return None


def _targets(libraries: Iterable[Library]) -> list[str]:
    try:
        targets = {target for library in libraries for target in library.targets()}
    except (OSError, ValueError):
        return []  # What could not be read may be the code that fits.
    return sorted(targets, key=lambda name: (name[0], len(name.rstrip("af")), name))


def runs_on(targets: Iterable[str], gpu: str) -> bool:
    """Whether some of that code serves an entry of a list of GPUs."""
    return any(_native.target_serves(target, gpu) for target in targets)


def gpu_fault(libraries: Iterable[Library], wanted: Iterable[str]) -> str | None:
    targets = _targets(libraries)
    # Packages add such kernels as a faster path for one GPU, and do without them elsewhere.
    if not all(target.endswith(("a", "f")) for target in targets):
        for gpu in (gpu for gpu in wanted if not runs_on(targets, gpu)):
            digits = gpu.partition("_")[2].rstrip("af")
            return (
                f"was built for another GPU: it has code for {' '.join(targets)}, and none that"
                f" runs on compute capability {digits[:-1]}.{digits[-1]}"
            )
    return None


def examine_packages(settled: Collection[str], visible: Sequence[str]) -> list[dict[str, Any]]:
    """An entry for each package that uses torch or CUDA in files other than `settled`."""
    environment = Environment()
    fit, report = Fit(environment, environment.paths), []
    for name, package in sorted(distributions(environment.paths).items()):
        libraries = [
            each
            for each in ([] if PROVIDER.match(name) else package.libraries(environment.abi))
            if each.path not in settled
            and (each.has_device_code or needs_torch(each) or _needs(each, _CUDA_LIBRARY))
        ]
        if libraries:
            title = "".join(fields(package.metadata, "Name")[:1]) or name
            fault = None if name == "torch" else fit.fault(libraries)
            remedy = f"Run `opkiln repair {title}`, which gets a build that fits."
            for_torch = "Install a torch whose CUDA version supports this GPU."
            entry = {
                "name": title,
                "version": package.version,
                "fault": fault or (gpu_fault(libraries, visible) if visible else None),
                "targets": _targets(libraries) if visible else [],
                "remedy": for_torch if name == "torch" else remedy,
            }
            report.append(entry)
    return report
