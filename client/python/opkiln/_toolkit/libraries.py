"""Gives a toolkit cuBLAS and the other libraries whose headers torch's own headers include.

They come to gigabytes, and torch's wheels bring most of them, so only the rest is downloaded.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Iterator

from opkiln._toolkit import archives, wheels
from opkiln._toolkit.compilers import major_of
from opkiln._toolkit.folder import Folder, set_link

_HEADERS = {
    "cublas": "cublas_v2.h",
    "cusparse": "cusparse.h",
    "cusolver": "cusolverDn.h",
    "curand": "curand_kernel.h",
    "nvrtc": "nvrtc.h",
    "nvtx": "nvtx3",
}


def _wheel_roots(site: Path | None, cuda: str) -> list[Path]:
    """From CUDA 13 on, NVIDIA's wheels share one folder."""
    apart = ["cublas", "cusparse", "cusolver", "curand", "cufft", "cuda_nvrtc", "nvtx"]
    names = [f"cu{major_of(cuda)}"] if major_of(cuda) >= 13 else apart
    return [site / "nvidia" / name for name in names] if site else []


def _absent(roots: list[Path]) -> list[str]:
    return [
        name
        for name, header in _HEADERS.items()
        if not any((root / "include" / header).exists() for root in roots)
    ]


def _additions(home: Path, roots: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file that `home` lacks, and its source. A link into a removed venv counts as lacking."""
    for root in roots:
        pairs = [(home / "include" / each.name, each) for each in root.glob("include/[!_]*")]
        for library in sorted(root.glob("lib/lib*.so.*")):
            pairs.append((home / "lib64" / f"{library.name.partition('.so.')[0]}.so", library))
        yield from ((ours, theirs) for ours, theirs in pairs if not ours.exists())


def _download(folder: Folder, cuda: str, names: list[str], site: Path | None) -> list[Path]:
    def fill(place: Path) -> Path:
        if major_of(cuda) > 11:
            return wheels.install_parts(folder, place, cuda, names, site)
        parts = [f"lib{name}" if name.startswith("cu") else f"cuda_{name}" for name in names]
        return archives.install_parts(folder, place, cuda, parts)

    root = folder.path / f"libraries-{cuda}-{'-'.join(names)}"
    if not root.exists():
        with folder.step(f"installing {', '.join(names)}, which torch's packages do not bring"):
            folder.install(root.name, fill)
    return _wheel_roots(root, cuda) if major_of(cuda) > 11 else [root]


def _try_hard_link(source: Path, link: Path) -> bool:
    try:
        os.link(source.resolve(), link)
    except OSError:
        return False
    return True


def is_complete(home: Path, cuda: str, site: Path | None) -> bool:
    lacking = _additions(home, _wheel_roots(site, cuda))
    return not _absent([home]) and not any(lacking) and not (home / "unfinished").exists()


def complete(folder: Folder, home: Path, cuda: str, site: Path | None) -> None:
    """`site` is the folder that holds torch, if that torch is of this CUDA version."""
    roots = _wheel_roots(site, cuda)
    if names := _absent(roots):
        roots += _download(folder, cuda, names, site)
    is_temporary = site is not None and (site / ".opkiln-temporary").exists()
    (home / "unfinished").touch()
    for ours, theirs in _additions(home, roots):
        is_library = ours.parent.name == "lib64"
        if is_library and not (is_temporary and site in theirs.parents):
            set_link(ours, theirs.absolute())
            continue
        # Copies outlive the environment, and each appears whole.
        draft = folder.scratch / "draft"
        if theirs.is_dir():
            shutil.copytree(theirs, draft)
        elif not (is_library and _try_hard_link(theirs, draft)):
            shutil.copy(theirs, draft)
        if is_library:
            # A program that is linked with it looks for its versioned name.
            draft.rename(ours.with_name(theirs.name))
            set_link(ours, theirs.name)
        else:
            draft.rename(ours)
    (home / "unfinished").unlink()
