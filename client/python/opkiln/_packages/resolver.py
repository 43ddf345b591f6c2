"""Runs the installer until its answer accepts the torch that is installed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from typing import TYPE_CHECKING, Any, Sequence, cast

from opkiln._packages import origin, wheel_file
from opkiln._packages.installed import fields, requirement_name
from opkiln._packages.resolve import (
    Conflict,
    Incoming,
    Job,
    Placeholders,
    Resolution,
    ResolutionError,
)
from opkiln._packages.target import Target
from opkiln._system.messages import UserError, say

if TYPE_CHECKING:
    from opkiln._packages.source import Source
    from opkiln._packages.wheels import Wheels


class NoSourceError(UserError):
    pass


class Resolver:
    """`undo` ends with the install. An installer's own command does not have `keeps_torch`."""

    def __init__(self, target: Target, undo: contextlib.ExitStack, keeps_torch: bool) -> None:
        self.target, self._undo = target, undo
        self._from_source: dict[str, str] = {}  # With the metadata that each source has.
        self._conflicts: dict[str, Conflict] = {}
        self._refreshed: list[str] = []
        self._kept_torch = ""
        torch = target.installed().get("torch")
        if torch and target.request.names_another_torch(torch.version):
            target.expect_another_torch()
        # uv does not see the packages that a venv inherits from its base.
        elif torch and (not target.installer.uv or str(torch.site) in target.environment.sites):
            self._kept_torch = torch.version if keeps_torch else ""

    @functools.cached_property
    def wheels(self) -> Wheels:
        """Most requests build nothing, and need not import all this."""
        from opkiln._packages.wheels import Wheels

        return Wheels(self.target, self._undo)

    def _run(
        self, job: Job, running: contextlib.ExitStack, verify: Any = None
    ) -> Resolution | None:
        def metadata(source: Source) -> str:
            if verify:  # Before any of its code runs.
                verify(source)
            return self.wheels.metadata(source)

        name = "uv" if self.target.installer.uv else "pip"
        resolve = importlib.import_module(f"opkiln._packages.resolve_{name}").resolve
        resolving = resolve(self.target, job, Placeholders(self.target, metadata))
        return cast("Resolution | None", running.enter_context(resolving))

    def resolve_alone(self, where: origin.Origin, running: contextlib.ExitStack) -> Resolution:
        """One package, from the request's own sources."""
        request = self.target.request
        arguments = [*where.arguments, "--no-deps", "--force-reinstall"]
        arguments += self.target.source_options()
        arguments += [*request.destination_options(), *request.only("--config-settings")]
        try:
            resolution = self._run(Job(arguments, is_quiet=True), running, where.verify)
        except ResolutionError as error:
            lacks = "No matching distribution|No solution found|Could not find a version"
            if where.is_from_index and re.search(lacks, str(error)):
                raise NoSourceError("the index has no source of that release") from None
            raise
        assert resolution is not None
        return resolution

    def _may_build_instead(self, name: str) -> bool:
        request = self.target.request
        refused = ",".join(request.values("--only-binary")).split(",")
        return not request.has("--no-build") and not {name, ":all:"} & set(refused)

    def _metadata_of_source(self, conflict: Conflict) -> str | None:
        is_direct = any("@" in it.text for it in self.target.request.named.get(conflict.name, ()))
        if is_direct or not conflict.is_wheel or not self._may_build_instead(conflict.name):
            return None
        where = origin.in_index(self.target, conflict.name, conflict.version)
        with contextlib.suppress(NoSourceError), contextlib.ExitStack() as running:
            return self.resolve_alone(where, running).incoming[0].metadata
        return None

    def _job(self, arguments: Sequence[str]) -> Job:
        target, added = self.target, []
        pins = [f"torch=={self._kept_torch}"] if self._kept_torch else []
        for name, metadata in self._from_source.items():
            if target.installer.uv:  # Even with --no-binary, it would go by the wheel's metadata.
                folders = target.new_folder("placeholder"), target.new_folder("empty")
                pins.append(f"{name} @ {wheel_file.write_placeholder(metadata, *folders).as_uri()}")
            else:
                added += ["--no-binary", name]
        if target.installer.uv:
            added += [f"--refresh-package={name}" for name in self._refreshed]
        added += ["-c", target.write_list(pins)] if pins else []
        return Job([*arguments, *added], self._kept_torch, list(self._conflicts))

    def _mismatch(self, conflict: Conflict) -> str:
        return (
            f"{conflict.name} {conflict.version} needs torch{conflict.wanted}, and opkiln keeps the"
            f" torch that is installed, {self._kept_torch}"
        )

    def _resolve(
        self, arguments: Sequence[str], running: contextlib.ExitStack
    ) -> Resolution | None:
        while True:
            try:
                return self._run(self._job(arguments), running)
            except Conflict as conflict:
                is_new = conflict.name not in self._from_source
                if is_new and (metadata := self._metadata_of_source(conflict)):
                    say(f"{self._mismatch(conflict)}. Building it from its source")
                    self._from_source[conflict.name] = metadata
                else:
                    self._from_source.pop(conflict.name, None)
                    self._conflicts[conflict.name] = conflict
            except ResolutionError as error:
                lines = [f"{self._mismatch(each)}." for each in self._conflicts.values()]
                if lines:
                    lines.append("To change torch, name the version that you want in this command.")
                raise ResolutionError("\n".join([str(error), *lines])) from None

    def _judge_older_releases(self, incoming: Sequence[Incoming]) -> None:
        """An older release is taken unasked only if it is the one that was made for this torch."""
        for package in incoming:
            conflict = self._conflicts.get(package.name)
            if conflict is None:
                continue
            required = fields(package.metadata, "Requires-Dist")
            if not any("==" in it and requirement_name(it) == "torch" for it in required):
                raise UserError(
                    f"{self._mismatch(conflict)}. The newest release that accepts it is"
                    f" {package.version}. Ask for {package.name}=={package.version}, or name"
                    " another torch in this command."
                )
            say(
                f"taking {package.name} {package.version}, the release for torch {self._kept_torch}"
            )

    def resolve(self, arguments: Sequence[str], running: contextlib.ExitStack) -> Resolution | None:
        """None if the installer has nothing to install, as with --dry-run."""
        resolution = self._resolve(arguments, running)
        if resolution:
            self._judge_older_releases(resolution.incoming)
            self.target.expect(resolution.unpacked)
        return resolution
