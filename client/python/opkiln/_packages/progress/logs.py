"""Keeps the output and the record of each of the user's latest builds."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import BinaryIO, Iterator, NamedTuple

from opkiln import _native
from opkiln._packages.progress.record import VERSION, Record

_MOST_BUILDS = 100
_MOST_BYTES = 200 << 20
_BYTES_OF_EACH_END = 8 << 20  # Of one log.


class KeptBuild(NamedTuple):
    record: Record
    log: Path | None


def _folders() -> Iterator[Path]:
    """The second is for a user with no home to write to."""
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    if os.path.isabs(state):
        yield Path(state, f"opkiln/logs/v{VERSION}")
    with contextlib.suppress(_native.Error):
        yield Path(os.fsdecode(_native.private_folder()), f"logs/v{VERSION}")


def _is_ours(folder: Path) -> bool:
    """`sudo` may have kept another user's HOME."""
    nearest = next(it for it in (folder, *folder.parents) if os.path.exists(it))
    return nearest.stat().st_uid == os.geteuid() and os.access(nearest, os.W_OK)


def _folder() -> Path | None:
    return next(filter(_is_ours, _folders()), None)


def _file_name(package: str) -> str:
    return re.sub(r"[^\w-]", "_", package, flags=re.ASCII)[:100]


def _create(path: Path) -> BinaryIO:
    return open(path, "wb", 0, opener=lambda name, flags: os.open(name, flags, 0o600))


def _remove_oldest(folder: Path) -> None:
    builds: dict[str, list[tuple[int, int, Path]]] = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            stat = path.stat()
            builds.setdefault(path.stem, []).append((stat.st_mtime_ns, stat.st_size, path))
    total = 0
    for count, files in enumerate(sorted(builds.values(), key=max, reverse=True), 1):
        total += sum(size for _, size, _ in files)
        for _, _, path in files if count >= _MOST_BUILDS or total > _MOST_BYTES else ():
            path.unlink(missing_ok=True)


def earlier_builds(package: str) -> list[KeptBuild]:
    """The latest comes last. Those that cannot be read are passed over."""
    folder, found = _folder(), []
    for path in folder.glob(f"{_file_name(package)}.*.json") if folder else ():
        with contextlib.suppress(OSError, ValueError):
            log = path.with_suffix(".log")
            record = Record.decode(path.read_text("utf-8"))
            found.append(KeptBuild(record, log if log.exists() else None))
    return sorted(found, key=lambda build: build.record.started)


def built_packages() -> list[str]:
    folder = _folder()
    return sorted({path.name.partition(".")[0] for path in folder.glob("*.log")} if folder else ())


class Log:
    """No build fails because its log cannot be written."""

    def __init__(self, package: str) -> None:
        self.path: Path | None = None  # Until it is kept.
        self.is_whole = True
        self._package = package
        self._stem: Path | None = None
        self._unwritten = bytearray()
        self._room = _BYTES_OF_EACH_END

    def _path(self, ending: str) -> Path:
        if self._stem is None:
            if (folder := _folder()) is None:
                raise PermissionError
            folder.mkdir(0o700, parents=True, exist_ok=True)
            _remove_oldest(folder)
            date = time.strftime("%Y%m%d-%H%M%S")
            self._stem = folder / f"{_file_name(self._package)}.{date}-{os.urandom(3).hex()}"
        return Path(f"{self._stem}{ending}")

    def keep(self) -> None:
        """Until then it is only in memory, since asking for metadata is no build."""
        if self.path is None:
            with contextlib.suppress(OSError):
                _create(self._path(".log")).close()
                self.path = self._path(".log")
        self.write(b"")

    def _append(self, data: bytes) -> None:
        try:
            if self.path and data:
                with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                    file.write(data)
        except OSError:
            self.is_whole = False

    def write(self, data: bytes) -> None:
        """The start is written as it comes. Of the rest, only the end waits for `flush`."""
        self._unwritten += data
        if self.path and self._room:
            start = bytes(self._unwritten[: self._room])
            del self._unwritten[: self._room]
            self._room -= len(start)
            self._append(start)
        if len(self._unwritten) > self._room + _BYTES_OF_EACH_END:
            del self._unwritten[self._room : -_BYTES_OF_EACH_END]
            self._unwritten[self._room : self._room] = b"\n[opkiln has left out the middle]\n"
            self.is_whole = False

    def flush(self) -> None:
        """An end that an earlier try of the build has left is replaced."""
        if self.path and self._unwritten:
            with contextlib.suppress(OSError):
                os.truncate(self.path, _BYTES_OF_EACH_END)
            self._append(bytes(self._unwritten))

    def save(self, record: Record) -> None:
        with contextlib.suppress(OSError):
            draft = self._path(".draft")
            with _create(draft) as file:
                file.write(record.encode().encode())
            draft.replace(self._path(".json"))
