"""Puts the environment back as it was. An installer cannot, once it has succeeded."""

from __future__ import annotations

import contextlib
import csv
import os
import re
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Iterator, NamedTuple

from opkiln._packages.installed import normal_name

# torch is held at its version, and pins these. They are most of an environment's files.
_HELD = re.compile(r"(torch|triton|nvidia_.*)-")


class Installed(NamedTuple):
    """One installation of a package. Another of the same version is not equal to it."""

    info: Path  # Its .dist-info folder.
    written_ns: int

    @property
    def distribution(self) -> metadata.Distribution:
        return metadata.PathDistribution(self.info)

    @property
    def name(self) -> str:
        return normal_name(self.distribution.metadata["Name"])

    @property
    def was_built_here(self) -> bool:
        """An index takes no wheel with the plain tag of this platform."""
        return "-linux_" in (self.distribution.read_text("WHEEL") or "")

    def files(self) -> list[Path]:
        with open(self.info / "RECORD", encoding="utf-8", newline="") as record:
            names = [row[0] for row in csv.reader(record) if row]
        return [Path(os.path.normpath(self.info.parent / name)) for name in names]


def _installed(sites: list[Path]) -> set[Installed]:
    records = (record for site in sites for record in site.glob("*.dist-info/RECORD"))
    return {Installed(record.parent, record.stat().st_mtime_ns) for record in records}


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except FileNotFoundError:
        pass
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


class Snapshot:
    """Hard links to the packages' files. Installers replace a file, and never write into it."""

    def __init__(self, sites: list[Path], folder: Path) -> None:
        self._sites = sites
        self._before = _installed(sites)
        self._copies: dict[Path, Path] = {}
        for package in self._before:
            for file in [] if _HELD.match(package.info.name) else package.files():
                if file.suffix != ".pyc" and file not in self._copies:
                    self._copies[file] = folder / str(len(self._copies))
                    _duplicate(file, self._copies[file])

    def added(self) -> list[Installed]:
        return sorted(_installed(self._sites) - self._before)

    def restore(self) -> None:
        for file in (file for package in self.added() for file in package.files()):
            file.unlink(missing_ok=True)
            for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                compiled.unlink()
            for folder in [file.parent / "__pycache__", *file.parents]:
                with contextlib.suppress(OSError):  # It is not empty.
                    folder.rmdir()
        for file, copy in self._copies.items():
            if not os.path.lexists(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                _duplicate(copy, file)


@contextlib.contextmanager
def undone_on_failure(sites: list[Path]) -> Iterator[Snapshot]:
    ours = [site for site in sites if os.access(site, os.W_OK) or not site.exists()]
    # On the packages' own disk, where links can be made.
    parent = next(filter(Path.exists, ours), None)
    with tempfile.TemporaryDirectory(prefix=".opkiln-undo-", dir=parent) as folder:
        snapshot = Snapshot(ours, Path(folder))
        try:
            yield snapshot
        except BaseException:
            snapshot.restore()
            raise
