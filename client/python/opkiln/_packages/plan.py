"""Gets and checks every wheel of a request, without touching the environment."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Sequence, cast

from opkiln._packages import origin, recipe, wheel_file
from opkiln._packages.fit import PROVIDER, Fit, gpu_fault, needs_torch
from opkiln._packages.installed import LIBRARY_NAME, fields, read_libraries, requirement_name
from opkiln._packages.library import Library
from opkiln._packages.request import Request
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


class InstallerRun:
    """One that has resolved, and is ready to install once it has its wheels."""

    def __init__(self, resolution: Resolution) -> None:
        self.resolution = resolution
        self.wheels: dict[str, Path | None] = {}  # As Resolution.install takes them.
        self.recipes: dict[str, dict[str, Any]] = {}


class StartOver(Exception):
    """What the request was resolved with has turned out to be untrue."""


class NoSourceError(UserError):
    pass


def _requirements(metadata: str) -> set[str]:
    from packaging.requirements import Requirement

    return {str(Requirement(each)).lower() for each in fields(metadata, "Requires-Dist")}


def _dependencies_first(packages: Sequence[Incoming]) -> list[Incoming]:
    waiting, ordered = {each.name: each for each in packages}, []

    def visit(name: str) -> None:
        if package := waiting.pop(name, None):
            for requirement in fields(package.metadata, "Requires-Dist"):
                visit(requirement_name(requirement))
            ordered.append(package)

    for each in packages:
        visit(each.name)
    return ordered


class Planner:
    """`undo` ends with the install. An installer's own command does not have `keeps_torch`."""

    def __init__(self, target: Target, undo: contextlib.ExitStack, keeps_torch: bool) -> None:
        self.target, self._undo = target, undo
        self._from_source: dict[str, str] = {}  # With the metadata that each source has.
        self._conflicts: dict[str, Conflict] = {}
        self._refreshed: list[str] = []
        self._kept_torch = ""
        self.judges_installed = True  # Whether it rebuilds a named package that does not fit.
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

    def misfit(self, libraries: Sequence[Library]) -> str | None:
        """Why a package's libraries will not work after the install."""
        target = self.target
        libraries = list(filter(needs_torch, libraries))
        if not libraries:
            return None
        # Images set TORCH_CUDA_ARCH_LIST to every GPU that there is.
        wanted = target.gpus if target.request.has("--arch") else target.visible_gpus or target.gpus
        fault = Fit(target.environment, target.paths()).fault(libraries)
        return fault or gpu_fault(libraries, wanted)

    def _require_loading(self, resolution: Resolution, package: Incoming, libraries: Any) -> None:
        """Its maker's machine may have had libraries that are optional, but no other symbols."""
        checker, folders = self.wheels.checker, [str(resolution.unpacked())]
        for library in libraries:
            fault = checker.load_fault(library, folders)
            if fault and "cannot open shared object" not in fault:
                raise UserError(f"{library.name} of {package.name} does not load:\n{fault}")

    def _check_index_wheel(self, run: InstallerRun, package: Incoming) -> origin.Origin | None:
        """Returns the source that must take its place, if it does not fit."""
        resolution, name = run.resolution, package.name
        if name in self._from_source:
            return origin.in_index(self.target, name, package.version)
        files = resolution.unpack(package, LIBRARY_NAME.search)
        libraries = read_libraries(files, self.target.environment.abi)
        fault = self.misfit(libraries)
        if fault is None:
            if package.has_local_tag:
                self._require_loading(resolution, package, libraries)
            if any(map(needs_torch, libraries)):
                run.recipes[name] = {}
            return None
        if not self._may_build_instead(name):
            raise UserError(f"{name} {fault}, and the request forbids building it.")
        say(f"{name} {fault}. Building it from its source")
        if package.url is None:
            return origin.in_index(self.target, name, package.version)
        origin.require_release(name, package.version, package.url)
        python_files = resolution.unpack(package, lambda file: file.endswith(".py"))
        return origin.in_index(self.target, name, package.version, python_files)

    def _installed_misfits(self, names: Iterable[str]) -> dict[str, origin.Origin]:
        installed, found = self.target.installed(), {}
        for name in names:
            if name in installed and name != "torch" and not PROVIDER.match(name):
                package = installed[name]
                if fault := self.misfit(package.libraries(self.target.environment.abi)):
                    say(f"{name} {fault}. Building it from its source")
                    found[name] = origin.of_installed(self.target, package, recipe.read(package))
        return found

    def get_wheels(self, run: InstallerRun, checks_metadata: bool = False) -> InstallerRun:
        for package in _dependencies_first(run.resolution.incoming):
            if package.source is None:
                continue
            self.wheels.journal_site = run.resolution.site
            wheel = self.wheels.get(package.source)
            run.wheels[package.name], run.recipes[package.name] = wheel.path, wheel.recipe
            is_checked = checks_metadata and package.name not in self._refreshed
            if is_checked and _requirements(wheel.metadata) != _requirements(package.metadata):
                self._refreshed.append(package.name)
                raise StartOver
        return run

    def resolve(self, arguments: Sequence[str], running: contextlib.ExitStack) -> Resolution | None:
        """None if the installer has nothing to install, as with --dry-run."""
        resolution = self._resolve(arguments, running)
        if resolution:
            self._judge_older_releases(resolution.incoming)
            self.target.expect(resolution.unpacked)
        return resolution

    def plan(self, arguments: Sequence[str], running: contextlib.ExitStack) -> list[InstallerRun]:
        """The installers wait in `running`."""
        resolution, request = self.resolve(arguments, running), Request(arguments)
        if resolution is None:
            return []
        main, replacements = InstallerRun(resolution), {}
        is_for_here = not request.has(
            "--platform", "--python-platform", "--python-version", "--abi"
        )
        for package in resolution.incoming if is_for_here else ():
            is_provider = package.name in ("torch", "triton") or PROVIDER.match(package.name)
            is_checked = not package.source and not is_provider
            if is_checked and (where := self._check_index_wheel(main, package)):
                main.wheels[package.name], replacements[package.name] = None, where
        if self.judges_installed and not request.has("--target", "--prefix", "--root"):
            incoming = {package.name for package in resolution.incoming}
            replacements.update(self._installed_misfits(request.named.keys() - incoming))
        others = []
        for name, where in replacements.items():
            try:
                others.append(InstallerRun(self.resolve_alone(where, running)))
            except NoSourceError as error:
                raise UserError(
                    f"{name} does not fit, and {error}. Ask for its release for this torch, from"
                    " the index that torch came from."
                ) from None
        self.get_wheels(main, checks_metadata=not request.has("--no-deps"))
        return [main, *map(self.get_wheels, others)]
