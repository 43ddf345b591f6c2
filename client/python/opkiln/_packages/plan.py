"""Gets and checks every wheel of a request, without touching the environment."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

from opkiln._packages import origin, recipe
from opkiln._packages.fit import PROVIDER, Fit, gpu_fault, needs_torch
from opkiln._packages.installed import LIBRARY_NAME, fields, read_libraries, requirement_name
from opkiln._packages.lazy import folder as lazy_folder
from opkiln._packages.library import Library
from opkiln._packages.request import Request
from opkiln._packages.resolve import Incoming, Resolution
from opkiln._packages.resolver import NoSourceError, Resolver
from opkiln._system.messages import UserError, say


class InstallerRun:
    """One that has resolved, and is ready to install once it has its wheels."""

    def __init__(self, resolution: Resolution) -> None:
        self.resolution = resolution
        self.wheels: dict[str, Path | None] = {}  # As Resolution.install takes them.
        self.recipes: dict[str, dict[str, Any]] = {}


class StartOver(Exception):
    """What the request was resolved with has turned out to be untrue."""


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


class Planner(Resolver):
    judges_installed = True  # Whether it rebuilds a named package that does not fit.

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
                fault = self.misfit(package.libraries(self.target.environment.abi))
                for lazy in lazy_folder.unfinished([package]):
                    fault = fault or lazy.environment_fault()
                if fault:
                    say(f"{name} {fault}. Building it from its source")
                    found[name] = origin.of_installed(self.target, package, recipe.read(package))
        return found

    def _whole_from_cache(
        self, names: Iterable[str], running: contextlib.ExitStack
    ) -> Iterator[InstallerRun]:
        """For those that are lazy. Any other is finished in place, and needs no source."""
        installed = self.target.installed()
        for package in (installed[name] for name in names if name in installed):
            if any(lazy.has_cached_wheel() for lazy in lazy_folder.unfinished([package])):
                with contextlib.suppress(UserError):
                    where = origin.of_installed(self.target, package, recipe.read(package))
                    resolution = self.resolve_alone(where, running)
                    source = resolution.incoming[0].source
                    if source and self.wheels.stored(source).first_fitting():
                        yield InstallerRun(resolution)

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

    def plan(self, arguments: Sequence[str], running: contextlib.ExitStack) -> list[InstallerRun]:
        """The installers wait in `running`."""
        resolution, request = self.resolve(arguments, running), Request(arguments)
        if resolution is None:
            return []
        main, replacements = InstallerRun(resolution), {}
        others: list[InstallerRun] = []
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
            present = request.named.keys() - incoming
            replacements.update(self._installed_misfits(present))
            others += self._whole_from_cache(present - replacements.keys(), running)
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
