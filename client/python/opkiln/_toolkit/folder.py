"""The folder of toolkits. A tool is unpacked under `packages`, and then gets a link beside that.

Only links are looked at, so a tool that was cut off half way is never used. A tool that has
its link only ever gains files, since other nodes may be running it.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from opkiln._system.locks import wait_for_lock
from opkiln._system.messages import duration
from opkiln._system.status import Status
from opkiln._toolkit import ToolkitError

_LOCK_SECONDS = 3600
_LINES_OF_A_FAILURE = 30


def set_link(link: Path, target: str | Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _restore_missing(fresh: Path, installed: Path) -> None:
    for entry in fresh.iterdir():
        twin = installed / entry.name
        if not os.path.lexists(twin):
            entry.rename(twin)
        elif entry.is_dir() and not entry.is_symlink():
            _restore_missing(entry, twin)


class Folder:
    """The folder, while this process alone may change it."""

    def __init__(self, path: Path, lock: int, is_verbose: bool) -> None:
        self.path = path
        self.scratch = path / "scratch"
        self._lock, self._is_verbose = lock, is_verbose
        self._status = Status(is_plain=is_verbose)
        self._step, self._started = "", 0.0

    @contextlib.contextmanager
    def step(self, headline: str) -> Iterator[None]:
        """Says it once, and shows progress under it. A step within another is not shown."""
        if self._step:
            yield
            return
        self._step, self._started = headline, time.monotonic()
        try:
            with self._status:
                self._status.say(headline)
                yield
        finally:
            self._step = ""

    def show_progress(self, doing: str, fraction: float | None = None) -> None:
        self._status.show(f"{doing}, after {duration(time.monotonic() - self._started)}", fraction)

    def install(self, name: str, fill: Callable[[Path], Path]) -> None:
        """`fill` unpacks into the path that it is given, and returns the folder to link to."""
        link, place = self.path / name, self.path / "packages" / name
        if link.exists():
            _restore_missing(fill(self.scratch / name), link)
            return
        link.unlink(missing_ok=True)
        shutil.rmtree(place, ignore_errors=True)
        place.parent.mkdir(exist_ok=True)
        try:
            root = fill(place)
        except BaseException:
            shutil.rmtree(place, ignore_errors=True)
            raise
        link.symlink_to(root.relative_to(self.path))

    def run(self, command: Sequence[str], variables: Mapping[str, str], remedy: str) -> None:
        """The program shares the lock, since it goes on writing if only this process is killed."""
        log = self.scratch / "log"
        with log.open("wb") as output, subprocess.Popen(
            command,
            env={**os.environ, "TMPDIR": str(self.scratch), **variables},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if self._is_verbose else output,
            stderr=subprocess.STDOUT,
            pass_fds=[self._lock],
        ) as process:
            try:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.5)
                    if self._step and not self._is_verbose:
                        self.show_progress("downloading and unpacking")
            finally:
                process.kill()
        if process.returncode != 0:
            lines = log.read_text("utf-8", "replace").splitlines()[-_LINES_OF_A_FAILURE:]
            said = "".join(f"  {line}\n" for line in lines)
            raise ToolkitError(f"this failed: {shlex.join(command)}\n{said}{remedy}")


@contextlib.contextmanager
def locked(path: Path, is_verbose: bool) -> Iterator[Folder]:
    path.mkdir(parents=True, exist_ok=True)
    with (path / "lock").open("a") as lock:
        notice = f"waiting for another process that is installing into {path}"
        if not wait_for_lock(lock.fileno(), notice, _LOCK_SECONDS):
            raise ToolkitError(
                f"another process has held {lock.name} for an hour. End it, and try again."
            )
        folder = Folder(path, lock.fileno(), is_verbose)
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir(exist_ok=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)
