"""Builds deferred files, each once among all the processes and nodes that share their folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any, Sequence

from opkiln._packages.lazy.folder import DeferredFile, holding
from opkiln._packages.lazy.workspace import Workspace
from opkiln._system import processes
from opkiln._system.messages import UserError, say


def place(file: Path, destination: Path) -> None:
    """It appears whole, also after a power cut, and on other nodes."""
    draft = destination.with_name(f".{destination.name}.{os.urandom(6).hex()}")
    try:
        shutil.copy(file, draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


class FileBuild(contextlib.ExitStack):
    """One file's compile, which ends when this is closed."""

    def __init__(self, workspace: Workspace, file: DeferredFile) -> None:
        super().__init__()
        self.file, self._workspace, self._lazy = file, workspace, workspace.lazy
        self._log = workspace.work / f"{file.name}.log"
        self._object = workspace.work / f"{file.name}.o"
        self._process: subprocess.Popen[bytes] | None = None

    def claim(self) -> bool:
        """False if another process is at it."""
        if not self.enter_context(holding(self._lazy.of(self.file, "lock"))):
            self.close()
            return False
        return True

    def start(self, is_idle: bool = False) -> None:
        if (kept := self._lazy.of(self.file, "o")).exists():
            self._object = kept
            return
        log = self.enter_context(self._log.open("wb"))
        call = self._workspace.compile_call(self.file, is_idle)
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        self._process = self.enter_context(processes.child(**call, **streams))
        if is_idle:
            self.callback(self.raise_priority)  # Even ending takes cycles.

    @property
    def session(self) -> int:
        """An idle compile leads its own."""
        return self._process.pid if self._process else -1

    def raise_priority(self) -> None:
        """Of an idle compile. Without scheduler autogroups only root could, so it stays idle."""
        with contextlib.suppress(OSError):
            if self.is_running:
                Path(f"/proc/{self.session}/autogroup").write_text("0")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def await_object(self) -> Path:
        if self._process and self._process.wait() != 0:
            cause = self._workspace.explain(self._log.read_text("utf-8", "replace"))
            cause = cause or f"Its compiler ended with status {self._process.returncode}."
            raise UserError(f"{self.file.source} of {self._lazy.name} does not compile:\n{cause}")
        self._workspace.require_same_environment()
        return self._object

    def keep(self) -> None:
        """The object stays even if it cannot be loaded alone, as the whole library can use it."""
        lazy, file, work = self._lazy, self.file, self._workspace.work
        try:
            if (made := self.await_object()) != lazy.of(file, "o"):
                place(made, lazy.of(file, "o"))
            self._workspace.link_alone(file, made)
        except UserError as error:
            lazy.of(file, "failed").write_text(str(error), "utf-8", "replace")
            raise
        for ending in ("code.so", "so"):
            place(work / f"{file.name}.{ending}", lazy.of(file, ending))
        lazy.of(file, "failed").unlink(missing_ok=True)
        for made in work.glob(f"{file.name}.*"):
            made.unlink()


def build_now(
    workspace: Workspace, files: Sequence[DeferredFile], occasion: str
) -> dict[str, UserError]:
    """Through the daemon, which knows how many fit the machine. Gives the errors by source."""
    lazy, errors, awaited = workspace.lazy, {}, set()
    waiting = list(files)
    running: list[FileBuild] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(holding(lazy.built / "awaited", fcntl.LOCK_SH))
        for file in files:
            lazy.of(file, "called").touch()
        while waiting or running:
            for file in waiting[:]:
                build = FileBuild(workspace, file)
                if len(running) >= len(os.sched_getaffinity(0)):
                    break
                if build.claim():
                    waiting.remove(file)
                    stack.enter_context(build)
                    if lazy.of(file, "so").exists():
                        build.close()
                        continue
                    say(f"building {file.source} of {lazy.name} {occasion}")
                    build.start()
                    running.append(build)
                elif file.name not in awaited:
                    awaited.add(file.name)
                    say(f"waiting for another process's build of {file.source} of {lazy.name}")
            for build in [each for each in running if not each.is_running]:
                running.remove(build)
                with build:
                    try:
                        build.keep()
                    except UserError as error:
                        errors[build.file.source] = error
            time.sleep(0.05 if waiting or running else 0)
    return errors


def build_for_call(workspace: Workspace, file: DeferredFile) -> Path:
    """Gives the path of what runtime.cpp loads, without its ending."""
    lazy, occasion = workspace.lazy, "for its first call"
    if not lazy.open_for_building():
        say(f"building {file.source} of {lazy.name} {occasion}, or taking it from the cache")
        with FileBuild(workspace, file) as build:
            build.start()
            workspace.link_alone(file, build.await_object())
        return workspace.work / file.name
    for error in build_now(workspace, [file], occasion).values():
        raise error
    return lazy.built / file.name
