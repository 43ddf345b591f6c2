"""The folder that a lazy package keeps beside its modules. formats.md describes its files."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from opkiln import _native
from opkiln._packages import recipe
from opkiln._packages.installed import Distribution, distributions
from opkiln._packages.request import Request
from opkiln._system.digests import digest_of
from opkiln._system.messages import UserError
from opkiln._system.torch_build import TorchBuild, find_torch

VERSION = 1
PLAN, INPUTS, COMMAND, BUILT = "plan.json", "inputs.zip", "command", "built"
_NAME = re.compile(r"\w+\.lazy-[0-9a-f]+")


def background_jobs() -> int:
    text = os.environ.get("OPKILN_LAZY_JOBS")
    if text and not text.isdigit():
        raise UserError(f"OPKILN_LAZY_JOBS is '{text}', but must be a number, or 0 for none.")
    if _native.switches()["no_compile"]:
        return 0
    limit = text or os.environ.get("MAX_JOBS", "")
    return int(limit) if limit.isdigit() else len(os.sched_getaffinity(0))


def is_asked_for(request: Request) -> bool:
    text = os.environ.get("OPKILN_LAZY") or "0"
    is_set = text.lower() in ("1", "true", "yes", "on")
    if not is_set and text.lower() not in ("0", "false", "no", "off"):
        raise UserError(f"OPKILN_LAZY is '{text}', but must be true or false, or 1 or 0.")
    background_jobs()  # The background build has nobody to complain to.
    return is_set or request.has("--lazy")


class DeferredFile(NamedTuple):
    name: str  # Of what is built from it.
    source: str  # As the user knows it: within the source tree.
    functions: list[str]
    object: str  # Its word in its library's link.
    compile: dict[str, Any]  # The words, folder and variables of a command.
    library: dict[str, Any]


class LazyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.site, self.built = path, path.parent, path / BUILT

    @property
    def is_unfinished(self) -> bool:
        return (self.path / PLAN).exists()

    @functools.cached_property
    def plan(self) -> dict[str, Any]:
        try:
            plan = dict(json.loads((self.path / PLAN).read_bytes()))
        except FileNotFoundError:
            raise UserError(
                f"the package of {self.path} has been replaced. Start this program again."
            ) from None
        except (ValueError, TypeError):
            raise UserError(
                f"{self.path / PLAN} is damaged. Install its package with --force-reinstall."
            ) from None
        if plan.get("version") != VERSION:
            raise UserError(f"a newer opkiln made {self.path}. Upgrade opkiln.")
        return plan

    @property
    def name(self) -> str:
        return str(self.plan["name"])

    @functools.cached_property
    def files(self) -> list[DeferredFile]:
        libraries = self.plan["libraries"]
        return [DeferredFile(**file, library=each) for each in libraries for file in each["files"]]

    def of(self, file: DeferredFile, ending: str) -> Path:
        return self.built / f"{file.name}.{ending}"

    def remaining(self) -> list[DeferredFile]:
        return [file for file in self.files if not self.of(file, "o").exists()]

    def failure(self, file: DeferredFile) -> str | None:
        with contextlib.suppress(OSError):
            return self.of(file, "failed").read_text("utf-8", "replace")
        return None

    def owner(self) -> Distribution | None:
        """None before it is installed, and once it is removed or another install has its place."""
        packages = distributions([self.site]).values()
        stem = self.path.name.partition(".")[0].replace("_", "-")
        by_likelihood = sorted(packages, key=lambda each: each.name != stem)
        listed = f"{self.path.name},,"
        return next((each for each in by_likelihood if listed in each.read("RECORD")), None)

    def open_for_building(self) -> bool:
        """False if what is built cannot be kept here."""
        with contextlib.suppress(OSError):
            if not self.built.exists() and self.owner():
                self.built.mkdir(exist_ok=True)
                for lock in ("users", "background"):
                    (self.built / lock).touch()
        return os.access(self.built, os.W_OK)

    def torch(self) -> TorchBuild | None:
        return find_torch(self.plan["paths"])

    def environment_fault(self) -> str | None:
        """Files that are built with other headers than the rest would not fit it."""
        then, torch = self.plan["torch"], self.torch()
        if then and not (torch and [torch.version, torch.cuda, torch.commit] == then):
            now = f"has torch {torch.version}" if torch else "has no torch"
            return f"was installed with --lazy for torch {then[0]}, and this environment {now}"
        for name, digest in self.plan.get("outside_files", {}).items():
            if digest_of(self.site / name) != digest:
                return f"was installed with --lazy, and {self.site / name} has changed since"
        return None

    def has_cached_wheel(self) -> bool:
        """Whether somebody has built it whole meanwhile, and no process needs this folder."""
        if not (stored := self.plan["stored"]) or is_locked(self.built / "users"):
            return False
        records = _native.find_wheels(stored["key"], True)
        parts = ("variables", "gpus", "cpu_features")
        return any(
            all(it["details"][part] == stored["details"][part] for part in parts) for it in records
        )

    def background_process(self) -> str | None:
        """Which one runs, as "process 12 on node3"."""
        if not is_locked(self.built / "background"):
            return None
        return (self.built / "background").read_text("utf-8", "replace") or "a process"


def of_package(package: Distribution) -> list[LazyFolder]:
    """Also one that is finished, and is kept for the processes that still use it."""
    return [LazyFolder(it) for it in package.recorded_files(".lazy-") if _NAME.fullmatch(it.name)]


def list_as_folder(package: Distribution) -> None:
    """Installers remove a folder that RECORD names, with whatever it holds by then."""
    files = [it for it in package.recorded_files(".lazy-") if _NAME.fullmatch(it.parent.name)]
    if files:
        name = files[0].parent.name
        rows = {f"{name}/{file.name}": "" for file in files}
        recipe.edit_record(package, {**rows, name: f"{name},,\n"})


def unfinished(packages: Iterable[Distribution]) -> list[LazyFolder]:
    return [each for package in packages for each in of_package(package) if each.is_unfinished]


@contextlib.contextmanager
def holding(path: Path, mode: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> Iterator[bool]:
    """Gives whether it has the lock. Where there are no locks, work is at worst done twice."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        has_it = True
        try:
            fcntl.flock(descriptor, mode)
        except OSError as error:
            has_it = not isinstance(error, BlockingIOError)
        yield has_it
    finally:
        os.close(descriptor)


def is_locked(path: Path, without_locks: bool = False) -> bool:
    """By anyone, and in either mode."""
    try:
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        return isinstance(error, BlockingIOError) or without_locks
    return False
