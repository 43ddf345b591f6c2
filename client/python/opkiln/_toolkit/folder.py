"""The folder of toolkits. A tool is unpacked under `packages`, and then gets a link beside that.

Only links are looked at, so a tool that was cut off half way is never used.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from opkiln._system.locks import wait_for_lock
from opkiln._toolkit import ToolkitError

_LOCK_SECONDS = 3600


def set_link(link: Path, target: str | Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


class Folder:
    """The folder, while this process alone may change it."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.scratch = path / "scratch"
        self._lock = lock

    def install(self, name: str, fill: Callable[[Path], Path]) -> None:
        """`fill` unpacks into the path that it is given, and returns the folder to link to."""
        link, place = self.path / name, self.path / "packages" / name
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
        """Runs an installer, which shows its own progress.

        It shares the lock, since it goes on writing if only this process is killed.
        """
        status = subprocess.run(
            command,
            env={**os.environ, "TMPDIR": str(self.scratch), **variables},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[self._lock],
        ).returncode
        if status != 0:
            raise ToolkitError(f"this failed, as shown above: {shlex.join(command)}\n{remedy}")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[Folder]:
    path.mkdir(parents=True, exist_ok=True)
    with (path / "lock").open("a") as lock:
        notice = f"waiting for another process that is installing into {path}"
        if not wait_for_lock(lock.fileno(), notice, _LOCK_SECONDS):
            raise ToolkitError(
                f"another process has held {lock.name} for an hour. End it, and try again."
            )
        folder = Folder(path, lock.fileno())
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir(exist_ok=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)
