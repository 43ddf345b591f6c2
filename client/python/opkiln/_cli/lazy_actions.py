"""What the script lazy.py does."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

from opkiln import Error
from opkiln._packages import normal_name
from opkiln._packages.installed import distributions
from opkiln._packages.lazy import background, building, folder
from opkiln._packages.lazy.folder import LazyFolder
from opkiln._packages.lazy.workspace import Workspace
from opkiln._packages.target import work_folder
from opkiln._system import BINARY
from opkiln._system.messages import UserError


def _obtain(lazy: LazyFolder, name: str, stack: contextlib.ExitStack) -> Path:
    is_built = (lazy.built / f"{name}.so").exists()
    if is_built and not lazy.is_unfinished:
        return lazy.built / name
    (file,) = (each for each in lazy.files if each.name == name)
    subprocess.run([BINARY, "record-call", lazy.name, file.source], stdin=subprocess.DEVNULL)
    if is_built:
        return lazy.built / name
    try:
        return building.build_for_call(Workspace(lazy, stack.enter_context(work_folder())), file)
    except UserError as error:
        raise UserError(f"{error}\nThe next call tries it again.") from None
    finally:
        background.start(lazy)


def call(path: str, name: str) -> None:
    caller, has_answered = socket.socket(fileno=0), False

    def end_with_caller() -> None:
        with contextlib.suppress(OSError):
            caller.recv(1)
        if not has_answered:
            os.kill(os.getpid(), signal.SIGTERM)

    watcher = threading.Thread(target=end_with_caller, daemon=True)
    watcher.start()
    with contextlib.ExitStack() as stack:
        try:
            answer = f"+{_obtain(LazyFolder(Path(path)), name, stack)}"
        except (UserError, Error) as error:
            answer = f"-{error}"
        except OSError as error:
            answer = f"-cannot build a deferred file of {path}: {error}"
        has_answered = True
        with contextlib.suppress(OSError):
            caller.sendall(os.fsencode(answer.replace("\0", "")) + b"\0")
        watcher.join()


def resume(path: str) -> None:
    background.run(LazyFolder(Path(path)))


def _prewarm(name: str, sources: list[str], may_build: bool) -> dict[str, list[str]]:
    paths = os.environ.get("_OPKILN_PACKAGE_DIRS", "").split(":")
    if (package := distributions(filter(None, paths)).get(normal_name(name))) is None:
        raise UserError(f"it is not installed. Run `opkiln install --lazy {name}` first")
    outcomes = {source: ["cached", "built with its package"] for source in sources}
    for lazy in folder.unfinished([package]):
        listed = [file for file in lazy.files if file.source in sources]
        files = [file for file in listed if not lazy.of(file, "so").exists()]
        outcomes.update({file.source: ["cached", "deferred"] for file in listed})
        outcomes.update({file.source: ["missing", "not built yet"] for file in files})
        if files and may_build:
            if not lazy.open_for_building():
                raise UserError(f"you may not write to {lazy.path}")
            with work_folder() as work:
                errors = building.build_now(Workspace(lazy, work), files, "ahead of its first call")
            outcomes.update({file.source: ["built", "deferred"] for file in files})
            outcomes.update({source: ["failed", str(error)] for source, error in errors.items()})
            background.start(lazy)
    return outcomes


def prewarm(mode: str, name: str, *sources: str) -> None:
    try:
        outcomes = _prewarm(name, list(sources), may_build=mode == "build")
    except (UserError, Error, OSError) as error:
        outcomes = {source: ["failed", str(error)] for source in sources}
    print(f"\n{json.dumps(outcomes)}")
