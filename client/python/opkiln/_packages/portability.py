"""Frees a wheel of its builder's folders, and judges whether it may serve another install."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterable, Sequence

from opkiln._packages.build import Build
from opkiln._packages.installed import files_under
from opkiln._packages.library import Library
from opkiln._packages.target import Target
from opkiln._system import PACKAGE

_SYSTEM = ("/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/sys", "/dev", "/run", "/var/lib")
_RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|util|stdc\+\+|gcc_s|gomp|python[\d.]+)\.so.*")
_LOADED_BY_TORCH = re.compile(
    r"lib(c10\w*|torch\w*|cudart|cublas(Lt)?|cusparse|curand|cufft|cudnn|nccl|nvrtc)\.so.*"
)


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(folder.rstrip("/") + "/") for folder in folders)


def _with_real_paths(folders: Iterable[str]) -> list[str]:
    return [each for folder in folders for each in {folder, os.path.realpath(folder)}]


def _installed_folders(target: Target) -> list[str]:
    environment = target.environment
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    folders = [environment.prefix, environment.base_prefix, *environment.sites, f"{data}/opkiln"]
    return [*folders, *(path for path in environment.paths if path.endswith("-packages")), PACKAGE]


def lasting_folders(target: Target) -> list[str]:
    """Those whose headers and libraries are still there after the install."""
    torch = target.torch()
    folders = [*_installed_folders(target), *_SYSTEM, *([str(torch.folder)] if torch else [])]
    return [it for it in _with_real_paths(folders) if not is_under(it, [str(target.work)])]


def _tool_folders(build: Build, target: Target) -> list[str]:
    """Those that any builder has in some place, and whose contents the key stands for."""
    folders = [*_installed_folders(target), *build.tools, *target.lent(), str(build.folder)]
    torch = target.torch() if build.source.depends_on_torch else None
    folders += [str(torch.folder)] if torch else []
    return _with_real_paths([*folders, *filter(None, [build.toolkit.get("CUDA_HOME")])])


def _free_run_path(library: Library, top: Path, private: Sequence[str], sites: list[str]) -> None:
    uses_torch = any(name.startswith(("libc10", "libtorch")) for name in library.needed)
    kept = []
    for entry in library.raw_run_path:
        provided = [
            name
            for name in library.needed
            if os.path.exists(os.path.join(entry, name))
            and not _RUNTIME.fullmatch(name)
            and not (uses_torch and _LOADED_BY_TORCH.fullmatch(name))
        ]
        site = next((site for site in sites if is_under(entry, [site])), None)
        if provided and site:
            installed = top / os.path.relpath(entry, site)
            kept.append(f"$ORIGIN/{os.path.relpath(installed, os.path.dirname(library.path))}")
        elif provided or not (is_under(entry, private) or "/opkiln/launchers/" in entry):
            kept.append(entry)
    if kept != library.raw_run_path:
        with contextlib.suppress(ValueError):  # There is no room.
            library.set_run_path(kept)


def _folder_named_in(file: Path, folders: Sequence[str]) -> str | None:
    if file.stat().st_size == 0:
        return None
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
        return next((it for it in folders if data.find(os.fsencode(f"{it}/")) >= 0), None)


def private_folders(build: Build, target: Target) -> list[str]:
    """Those that a wheel must not name."""
    own = [*_tool_folders(build, target), *_with_real_paths([str(build.root), str(target.work)])]
    private = sorted({it for it in own if it.count("/") > 1 and not is_under(it, _SYSTEM)})
    return [it for it in private if not is_under(it, set(private) - {it})]


def strip_folders(library: str, folders: Sequence[str]) -> str | None:
    """Gives one that it still names."""
    if not _folder_named_in(Path(library), folders):
        return None
    # Debug information names the headers of a compile that the launcher did not see.
    if strip := shutil.which("strip"):
        subprocess.run([strip, "--strip-debug", library], capture_output=True)
    return _folder_named_in(Path(library), folders)


def remove_builders_paths(
    top: Path, libraries: Sequence[Library], build: Build, target: Target
) -> str | None:
    """Changes the wheel that is unpacked in `top`. Returns what still ties it to this machine."""
    private = private_folders(build, target)
    lasting = [it for it in private if not is_under(it, _with_real_paths([str(target.work)]))]
    for library in libraries:
        _free_run_path(library, top, private, [*build.tools, *target.paths()])
        strip_folders(library.path, private)
    for file in files_under(top):
        # A project's own text may name a folder such as /opt/conda without depending on it.
        is_from_source = str(file.relative_to(top)) in (build.source.file_digests or ())
        is_checked = file.name != "METADATA" and not is_from_source
        # CMake gives pkg-config the folder in which the wheel was staged, which nobody keeps.
        named = lasting if file.suffix == ".pc" else private
        if is_checked and (folder := _folder_named_in(file, named)):
            return f"{file.relative_to(top)} holds the path {folder}"
    return None


def unknown_input(build: Build, target: Target) -> str | None:
    """What the wheel may depend on that its key does not cover."""
    source = build.source
    known = [*_tool_folders(build, target), *_with_real_paths([str(build.root)]), *_SYSTEM]
    known += _with_real_paths(target.environment.paths)
    # Hidden files and folders hold the settings and caches of tools.
    opened = (file for file in build.files_read if os.path.isfile(file) and "/." not in file)
    for path in (*build.progress.outside_folders, *opened):
        if not is_under(path, known) and not is_under(os.path.realpath(path), known):
            return f"its build read {path}, which is outside its source"
    if build.imported_torch and not source.depends_on_torch:
        return "its build imported torch unexpectedly"
    if source.is_sdist:
        return None
    if build.progress.has_uncached_compile or not build.progress.has_compiled:
        return "the launcher did not see all that its build read"
    return "its source changed during the build" if source.has_changed() else None
