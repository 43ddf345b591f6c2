"""Which packages make up an nvcc or a g++, and how they become an ordinary installation."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path
from typing import Callable

from opkiln._toolkit import ToolkitError, archives, conda, wheels
from opkiln._toolkit.folder import Folder, set_link

# The first with the C++20 that torch needs. What a newer one builds needs a newer libstdc++ than
# many systems have.
_GXX = 11


def major_of(cuda: str) -> int:
    return int(cuda.partition(".")[0])


def is_obtainable(cuda: str) -> bool:
    return major_of(cuda) >= 12 or cuda in archives.RELEASES


def check_obtainable(cuda: str) -> None:
    if not is_obtainable(cuda):
        remedy = (
            "torch accepts another minor version: use --cuda 11.4, or one up to 11.8."
            if major_of(cuda) == 11
            else "Install NVIDIA's CUDA Toolkit of that version, and set CUDA_HOME."
        )
        raise ToolkitError(f"there are no packages of nvcc {cuda}. {remedy}")


def _from_wheels(folder: Folder, place: Path, cuda: str, site: Path | None) -> Path:
    parts = ["nvcc", "nvvm", "crt", "cudart", "cccl", "profiler"]
    home = wheels.install_parts(folder, place, cuda, parts, site) / "nvidia" / f"cu{major_of(cuda)}"
    set_link(home / "lib64", "lib")
    # A wheel cannot hold links, and -lcudart would silently take the system's copy.
    set_link(home / "lib/libcudart.so", f"libcudart.so.{major_of(cuda)}")
    return home


def _from_conda(folder: Folder, place: Path, cuda: str) -> Path:
    parts = ["nvcc-impl", "nvcc-tools", "cccl", "profiler-api"]
    parts += ["cudart-dev", "cudart-static", "driver-dev"]
    conda.install(folder, place, [f"cuda-version {cuda}.*", *(f"cuda-{part}" for part in parts)])
    (target,) = place.glob("targets/*")
    # The prefix's own folders hold only some of the files, among those of other packages.
    if (place / "include").is_dir():
        (place / "include").rename(place / "conda-include")
    set_link(place / "include", target.relative_to(place) / "include")
    set_link(place / "lib64", target.relative_to(place) / "lib")
    return place


def _from_archives(folder: Folder, place: Path, cuda: str) -> Path:
    profiler = "cuda_profiler_api" if cuda == "11.8" else "cuda_nvprof"
    archives.install_parts(folder, place, cuda, ["cuda_nvcc", "cuda_cudart", "cuda_cccl", profiler])
    if not (place / "lib64").exists():
        set_link(place / "lib64", "lib")
    return place


def install_nvcc(
    folder: Folder, cuda: str, site: Path | None, complete: Callable[[Path], None]
) -> None:
    """`site` is the folder that holds torch, if that torch is of this CUDA version.

    `complete` gets the new toolkit before anything else can see it.
    """
    source, unpack = {
        11: ("NVIDIA's archives", _from_archives),
        12: ("conda-forge", _from_conda),
    }.get(major_of(cuda), ("NVIDIA's wheels", functools.partial(_from_wheels, site=site)))

    def fill(place: Path) -> Path:
        home = unpack(folder, place, cuda)
        complete(home)
        return home

    with folder.step(f"installing CUDA {cuda} from {source} into {folder.path}"):
        folder.install(f"cuda-{cuda}", fill)


def install_gxx(folder: Folder, home: Path) -> None:
    """One that the nvcc in `home` accepts."""
    limit = re.search(r"#if __GNUC__ > (\d+)", (home / "include/crt/host_config.h").read_text())
    version = min(_GXX, int(limit[1])) if limit else _GXX
    machine = platform.machine()
    system = "linux-64" if machine == "x86_64" else f"linux-{machine}"

    def fill(place: Path) -> Path:
        # A newer C library than the system's would build what does not load, and the newest ones
        # declare functions that clash with CUDA's.
        conda.install(folder, place, [f"gxx_impl_{system} {version}.*", f"sysroot_{system} 2.17.*"])
        for name in ("g++", "gcc", "c++", "cc"):
            set_link(place / "bin" / name, f"{machine}-conda-linux-gnu-{name}")
        # Debian's pyconfig.h only includes the one in this folder.
        multiarch = f"usr/include/{machine}-linux-gnu"
        for sysroot in place.glob("*/sysroot"):
            set_link(sysroot / multiarch, f"/{multiarch}")
        return place

    cause = "no C++ compiler here suits this nvcc"
    with folder.step(f"{cause}, so installing g++ {version} from conda-forge"):
        folder.install(f"gxx-{version}", fill)
