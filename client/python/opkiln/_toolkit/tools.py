"""What only some packages need of a toolkit: cuobjdump, NVML's header and the driver's stubs."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from opkiln._system.messages import UserError, say
from opkiln._toolkit import archives, compilers, conda, stubs, wheels
from opkiln._toolkit.folder import Folder

# cuobjdump runs the last.
_DOWNLOADS = ("include/nvml.h", "bin/cuobjdump", "bin/nvdisasm")
_SECONDS_BETWEEN_TRIES = 24 * 3600


class Tools:
    """Those that the toolkit in `home` lacks go to `place`, which may be the same folder."""

    def __init__(self, home: Path, place: Path, cuda: str, insists: bool) -> None:
        """Unless it `insists`, a failed download waits a day, since offline it always fails."""
        self._home, self._place, self._cuda, self._insists = home, place, cuda, insists
        self._failure_mark = place / "download-failed"

    def _has(self, name: str) -> bool:
        return (self._home / name).exists() or (self._place / name).exists()

    def _is_download_due(self) -> bool:
        if all(map(self._has, _DOWNLOADS[:2])) or not compilers.is_obtainable(self._cuda):
            return False
        if self._insists or not self._failure_mark.exists():
            return True
        return time.time() - self._failure_mark.stat().st_mtime > _SECONDS_BETWEEN_TRIES

    def _lacking_stubs(self) -> list[stubs.Stub]:
        return [
            stub
            for stub in stubs.STUBS
            if self._has(f"include/{stub.headers[0]}") and not self._has(f"lib64/stubs/{stub.name}")
        ]

    def is_any_due(self) -> bool:
        return self._is_download_due() or bool(self._lacking_stubs())

    def _download(self, folder: Folder) -> list[Path]:
        """Returns the folders that have them."""
        cuda, major, place = self._cuda, compilers.major_of(self._cuda), folder.scratch / "tools"
        if major == 11:
            parts = ["cuda_nvml_dev", "cuda_cuobjdump", "cuda_nvdisasm"]
            return [archives.install_parts(folder, place, cuda, parts)]
        if major == 12:
            parts = ["cuda-nvml-dev", "cuda-cuobjdump", "cuda-nvdisasm"]
            conda.install(folder, place, [f"cuda-version {cuda}.*", *parts])
            return [*place.glob("targets/*"), place]
        # These programs have wheels from 13.2 on, and read the code of earlier versions too.
        version = "13.2" if cuda in ("13.0", "13.1") else cuda
        programs = [f"nvidia-cuda-{name}=={version}.*" for name in ("cuobjdump", "nvdisasm")]
        wheels.install(folder, place, f"nvidia-nvml-dev=={cuda}.*", *programs)
        return [place / f"nvidia/cu{major}"]

    def _put(self, folder: Folder, file: Path, name: str) -> None:
        (self._place / name).parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy(file, folder.scratch / "draft")).rename(self._place / name)

    def add(self, folder: Folder, compiler: str) -> None:
        if self._is_download_due():
            try:
                with folder.step(f"installing cuobjdump and NVML's header for CUDA {self._cuda}"):
                    roots = self._download(folder)
            except UserError as error:
                self._place.mkdir(exist_ok=True)
                self._failure_mark.touch()
                cause = str(error) if self._insists else "`opkiln toolkit install` tries again."
                say(
                    f"going on without cuobjdump and NVML's header, as the download failed: {cause}"
                )
            else:
                for name in _DOWNLOADS:
                    files = [root / name for root in roots if (root / name).exists()]
                    if files and not self._has(name):
                        self._put(folder, files[0], name)
                self._failure_mark.unlink(missing_ok=True)
        includes = [self._home / "include", self._place / "include"]
        for stub in self._lacking_stubs():
            library = stubs.build(folder, stub, includes, compiler)
            self._put(folder, library, f"lib64/stubs/{stub.name}")
