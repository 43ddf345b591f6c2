"""Resolves with pip, which then waits with its wheels until it is told to install them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from opkiln._packages import normal_name, wheel_file
from opkiln._packages.installed import distributions, files_under
from opkiln._packages.request import Request
from opkiln._packages.resolve import (
    Conflict,
    Incoming,
    Job,
    Placeholders,
    Resolution,
    ResolutionError,
    Server,
)
from opkiln._packages.target import SCRIPTS, Target
from opkiln._packages.transaction import Change
from opkiln._system import processes
from opkiln._system.messages import UserError


class _PausedPip(Resolution):
    def __init__(
        self,
        target: Target,
        job: Job,
        report: Mapping[str, Any],
        placeholders: Placeholders,
        resume: Callable[[list[str | None], Callable[[], None]], None],
    ) -> None:
        self._target, self._resume = target, resume
        self._entries = {normal_name(each["name"]): each for each in report["incoming"]}
        self._folder = target.new_folder("incoming")
        self._is_unpacked = False
        folder = Request(job.arguments).last("--target") or os.environ.get("PIP_TARGET")
        self._target_folder = folder and os.path.abspath(folder)
        self.site = self._target_folder or report["scheme"]["purelib"]
        self.incoming = []
        for name, entry in self._entries.items():
            wheel = Path(entry["wheel"])
            try:
                metadata = wheel_file.read(wheel, "METADATA")
            except zipfile.BadZipFile as error:
                raise UserError(f"{wheel.name} is damaged: {error}. Get it again.") from None
            source = placeholders.sources.get(name)
            self.incoming.append(
                Incoming(name, metadata, entry["url"], source, "-linux_" in wheel.name)
            )

    def unpack(self, package: Incoming, is_wanted: Callable[[str], object]) -> list[Path]:
        wheel = Path(self._entries[package.name]["wheel"])
        names = list(filter(is_wanted, wheel_file.members(wheel)))
        if names and not self._is_unpacked:
            wheel_file.unpack(wheel, self._folder, is_wanted)
        return [self._folder / wheel_file.importable_path(name) for name in names]

    def unpacked(self) -> Path:
        from concurrent.futures import ThreadPoolExecutor

        def unpack(package: Incoming) -> None:
            self.unpack(package, lambda name: not (self._folder / name).exists())

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(unpack, [each for each in self.incoming if each.source is None]))
        self._is_unpacked = True
        return self._folder

    def _wheels(self, wheels: Mapping[str, Path | None]) -> dict[str, Path | None]:
        return {name: wheels.get(name, Path(it["wheel"])) for name, it in self._entries.items()}

    def _change_in_folder(self, name: str, wheel: Path, folder: str) -> Change:
        """With --target, pip replaces whole folders and uninstalls nothing."""
        scheme = dict.fromkeys(["purelib", "platlib", "data"], folder)
        scheme.update(scripts=f"{folder}/bin", headers=f"{folder}/include/python/{name}")
        written = wheel_file.installed_files(wheel, scheme)
        tops = {Path(folder, file.relative_to(folder).parts[0]) for file in written}
        return Change(name, [*tops, *(file for top in tops for file in files_under(top))], written)

    def changes(self, wheels: Mapping[str, Path | None]) -> list[Change]:
        installed, changes = self._target.installed(), []
        there = distributions([self.site])
        for name, wheel in self._wheels(wheels).items():
            if wheel and self._target_folder:
                changes.append(self._change_in_folder(name, wheel, self._target_folder))
            elif wheel:
                scheme = self._entries[name]["scheme"]
                earlier = {it.info: it for it in (installed.get(name), there.get(name)) if it}
                removed = [
                    file
                    for each in earlier.values()
                    if os.access(each.site, os.W_OK) and self._may_be_uninstalled(each.site)
                    for file in each.owned_files(self._target.environment.scheme["scripts"])
                ]
                changes.append(Change(name, removed, wheel_file.installed_files(wheel, scheme)))
        return changes

    def _may_be_uninstalled(self, site: Path) -> bool:
        environment = self._target.environment
        is_venv = environment.prefix != environment.base_prefix
        return not is_venv or str(site) == self.site or Path(environment.prefix) in site.parents

    def install(self, wheels: Mapping[str, Path | None], heartbeat: Callable[[], None]) -> None:
        self._resume([str(it) if it else None for it in self._wheels(wheels).values()], heartbeat)


@contextlib.contextmanager
def resolve(target: Target, job: Job, placeholders: Placeholders) -> Iterator[Resolution | None]:
    """Gives None if pip has ended without anything to install, as with --dry-run."""
    scratch = target.new_folder("pip")
    command = [target.environment.python, str(SCRIPTS / "paused_pip.py"), job.kept_torch]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server({**target.variables, "TMPDIR": str(scratch)}))
        log = stack.enter_context((scratch / "log").open("wb")) if job.is_quiet else None
        streams: Any = {"stdout": log, "stderr": subprocess.STDOUT} if log else {}
        sys.stdout.flush()
        process = stack.enter_context(
            processes.child([*command, *job.arguments], env=server.variables, **streams)
        )

        def failure(what: str) -> str:
            output = (scratch / "log").read_text("utf-8", "replace") if log else ""
            tail = "\n".join(output.strip().splitlines()[-8:])
            return f"pip could not {what}" + (f":\n{tail}" if tail else ", as shown above.")

        for question, answer in server.questions(process):
            if (event := question.pop("event")) == "ready":
                break
            if event != "conflict":
                answer(placeholders.answer({**question, "event": event}, server))
            elif question["name"] in job.accepted_conflicts:
                answer(None)
            else:
                raise Conflict(**question)
        else:
            if process.returncode != 0:
                raise ResolutionError(failure("get what was asked for"))
            yield None
            return

        def resume(wheels: list[str | None], heartbeat: Callable[[], None]) -> None:
            try:
                answer(wheels)
                list(server.questions(process, heartbeat))
            finally:
                processes.stop(process)  # Before any of its work is undone.
            if process.returncode != 0:
                raise UserError(failure("install the wheels"))

        yield _PausedPip(target, job, question, placeholders, resume)
