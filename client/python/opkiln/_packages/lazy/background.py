"""Builds the rest of a lazy package with the cycles that nobody wants, and then finishes it."""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

from opkiln import _native
from opkiln._packages.lazy import finishing
from opkiln._packages.lazy.building import FileBuild
from opkiln._packages.lazy.folder import (
    COMMAND,
    DeferredFile,
    LazyFolder,
    background_jobs,
    holding,
    is_locked,
)
from opkiln._packages.lazy.workspace import Workspace
from opkiln._packages.target import work_folder
from opkiln._system.messages import UserError

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_JUDGE_SPEED = 2
_LEAST_SHARE_OF_A_CORE = 0.25
_SECONDS_UNTIL_RETRY = 3600
# What nvcc may take for each GPU target, twice over, since the job itself needs memory too.
_BYTES_PER_TARGET = 8 << 30


def _has_work(lazy: LazyFolder) -> bool:
    may_go_on = not lazy.is_unfinished or background_jobs() or not lazy.remaining()
    return lazy.open_for_building() and bool(may_go_on)


def start(lazy: LazyFolder) -> None:
    """Unless it runs already."""
    if _has_work(lazy) and not lazy.background_process():
        command = (lazy.path / COMMAND).read_bytes().split(b"\0")[:-1]
        subprocess.run([*command, "resume", lazy.path])


def _cpu_seconds_by_session() -> dict[int, float]:
    seconds: dict[int, float] = collections.defaultdict(float)
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = status.read_bytes().rpartition(b")")[2].split()
            seconds[int(fields[3])] += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return seconds


class _Queue(contextlib.ExitStack):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._lazy = workspace, workspace.lazy
        self._running: list[FileBuild] = []

    def _is_due(self, file: DeferredFile) -> bool:
        """A failure may have been the machine's, but each import must not repeat it."""
        with contextlib.suppress(FileNotFoundError):
            failed = self._lazy.of(file, "failed").stat().st_mtime
            return time.time() - failed > _SECONDS_UNTIL_RETRY
        return not self._lazy.of(file, "so").exists()

    def _has_room(self) -> bool:
        needed = _BYTES_PER_TARGET * max(len(self._lazy.plan["gpus"]), 1)
        fits = not self._running or _native.available_memory() > needed * (len(self._running) + 1)
        return fits and len(self._running) < background_jobs()

    def _start_more(self) -> bool:
        """Gives whether any file is left."""
        due = list(filter(self._is_due, self._lazy.files)) if background_jobs() else []
        due.sort(key=lambda file: not self._lazy.of(file, "called").exists())
        for file in due:
            if is_locked(self._lazy.built / "awaited") or not self._has_room():
                break
            if (build := FileBuild(self._workspace, file)).claim():
                self._running.append(self.enter_context(build))
                build.start(is_idle=True)
        return bool(due)

    def _give_way(self) -> None:
        """A job must not wait for a compile that gets no cycles. If need be, it does it itself."""
        called = [it for it in self._running if self._lazy.of(it.file, "called").exists()]
        if not called or not is_locked(self._lazy.built / "awaited"):
            return
        for build in called:
            build.raise_priority()
        before = _cpu_seconds_by_session()
        time.sleep(_SECONDS_TO_JUDGE_SPEED)
        after = _cpu_seconds_by_session()
        for build in called:
            used = after[build.session] - before[build.session]
            if used < _LEAST_SHARE_OF_A_CORE * _SECONDS_TO_JUDGE_SPEED and build.is_running:
                self._running.remove(build)
                build.close()

    def _keep_finished(self) -> bool:
        finished = [each for each in self._running if not each.is_running]
        for build in finished:
            self._running.remove(build)
            with build, contextlib.suppress(UserError):  # doctor and the next call report it.
                build.keep()
        return bool(finished)

    def run(self) -> None:
        """It looks at the folder's files only when it might start one, as they may be on NFS."""
        while self._lazy.is_unfinished:
            self._keep_finished()
            self._give_way()
            may_start = not self._running or self._has_room()
            if may_start and not self._start_more() and not self._running:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _build_and_finish(lazy: LazyFolder) -> None:
    with work_folder() as work, _Queue(Workspace(lazy, work)) as queue:
        queue.run()
    if lazy.is_unfinished and not lazy.remaining():
        # A cleaner of /tmp may by now have taken files of the wheel from the first one.
        with work_folder() as work:
            finishing.make_whole(Workspace(lazy, work))


def run(lazy: LazyFolder) -> None:
    """It has nobody to talk to. Only its compiles are idle, since others wait for its locks."""
    lock, log = lazy.built / "background", lazy.built / "background.failed"
    if not _has_work(lazy):
        return
    with holding(lock) as is_alone:
        if not is_alone:
            return
        lock.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        log.unlink(missing_ok=True)
        try:
            if lazy.is_unfinished:
                _build_and_finish(lazy)
        except (UserError, OSError) as error:
            log.write_text(str(error), "utf-8", "replace")
        while not lazy.is_unfinished and is_locked(lazy.built / "users"):
            time.sleep(1)
    if not lazy.is_unfinished:
        finishing.remove_if_unused(lazy)
