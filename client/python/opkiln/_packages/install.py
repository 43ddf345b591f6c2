"""`opkiln install` and `opkiln wheel`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Callable, Iterator, Sequence

from opkiln import _native
from opkiln._packages import origin, recipe, transaction, uv_settings, wheel_file
from opkiln._packages.installed import distributions, with_dependencies
from opkiln._packages.lazy import folder as lazy_folder
from opkiln._packages.plan import InstallerRun, Planner, StartOver
from opkiln._packages.request import Request
from opkiln._packages.target import Target, work_folder
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer
from opkiln._system.messages import UserError, say

OWN_OPTIONS = ("--arch", "--python", "--wheel-dir", "--lazy")
# pip would refuse even to resolve for a system's own Python.
NOTHING_IS_INSTALLED = {"PIP_BREAK_SYSTEM_PACKAGES": "1"}
_MOST_ATTEMPTS = 10


@contextlib.contextmanager
def planning(
    environment: Environment, installer: Installer, request: Request, keeps_torch: bool = True
) -> Iterator[Planner]:
    """An editable build is taken back unless the block ends well."""
    with work_folder() as work, contextlib.ExitStack() as undo:
        target = Target(environment, installer, request, work)
        if installer.uv and not request.has("--group", "--project"):
            scratch = target.new_folder("settings")
            target.installer_options = uv_settings.options_without_match_runtime(scratch)
        planner = Planner(target, undo, keeps_torch)
        if request.has("--dry-run"):
            planner.wheels.never_builds = True
        yield planner


def _state(environment: Environment) -> dict[Path, int]:
    """A package that is installed again has a new folder of metadata, or a new RECORD in it."""
    state = {}
    for package in distributions(environment.sites).values():
        with contextlib.suppress(OSError):
            state[package.info] = package.info.lstat().st_mtime_ns
    return state


def _install_all(target: Target, runs: Sequence[InstallerRun], before: dict[Path, int]) -> None:
    site = runs[0].resolution.site
    with transaction.locked(site):
        if _state(target.environment) != before:
            say("the environment has changed meanwhile, so the request is resolved again")
            raise StartOver
        changes = [change for run in runs for change in run.resolution.changes(run.wheels)]
        with transaction.transaction(site, changes) as current:
            for run in runs:
                run.resolution.install(run.wheels, current.heartbeat)
                installed = distributions([site, target.environment.scheme["platlib"]])
                for name, build in run.recipes.items():
                    if name in installed:
                        recipe.write(installed[name], build, target.request, target.variables)
                        lazy_folder.list_as_folder(installed[name])


def _report(target: Target, runs: Sequence[InstallerRun], finished: Sequence[str]) -> None:
    installed = {**target.installed(), **distributions([runs[0].resolution.site])}
    names = sorted(
        {package.name for run in runs for package in run.resolution.incoming}.union(finished)
    )
    titles = [f"{name} {installed[name].version}" for name in names if name in installed]
    print(f"Installed {', '.join(titles)}" if titles else "Everything is installed already.")


def carry_out(
    planner: Planner, plan: Callable[[contextlib.ExitStack], list[InstallerRun]]
) -> list[InstallerRun]:
    """Plans again if another install gets in between. No wheel is built twice for that."""
    target = planner.target
    for _ in range(_MOST_ATTEMPTS):
        with contextlib.suppress(StartOver), contextlib.ExitStack() as running:
            before = _state(target.environment)
            runs = plan(running)
            if runs and _is_writable(runs[0].resolution.site):
                _install_all(target, runs, before)
            elif any(run.resolution.incoming for run in runs):
                raise UserError(f"you may not write to {runs[0].resolution.site}. Use a venv.")
            return runs
    raise UserError("other installs keep changing this environment. Wait for them, and try again.")


def _is_writable(folder: str) -> bool:
    return os.access(
        next(it for it in (Path(folder), *Path(folder).parents) if it.exists()), os.W_OK
    )


def await_uploads_or_warn() -> None:
    """The install has succeeded, whether or not its wheels can be published."""
    try:
        _native.await_uploads()
    except _native.Error as error:
        say(str(error))


def _settle_lazy_packages(target: Target, runs: Sequence[InstallerRun]) -> list[str]:
    """Of the request and what it depends on. Gives those that it has finished."""
    site, request = runs[0].resolution.site, target.request
    is_elsewhere = request.has("--target", "--prefix", "--root")
    installed = {**({} if is_elsewhere else target.installed()), **distributions([site])}
    names = [*request.named, *(package.name for run in runs for package in run.resolution.incoming)]
    names = names if request.has("--no-deps") else with_dependencies(names, installed)
    packages = [installed[name] for name in dict.fromkeys(names) if name in installed]
    if not any(map(lazy_folder.of_package, packages)):
        return []
    from opkiln._packages.lazy import installing

    if not target.is_lazy:
        return installing.finish(packages)
    installing.go_on_in_background(packages)
    return []


def finish(planner: Planner, runs: Sequence[InstallerRun], is_quiet: bool = False) -> None:
    finished = _settle_lazy_packages(planner.target, runs) if runs else []
    if finished or any(run.wheels for run in runs):
        await_uploads_or_warn()
    if runs and not is_quiet:
        _report(planner.target, runs, finished)


def install(
    environment: Environment, installer: Installer, request: Request, keeps_torch: bool = True
) -> None:
    arguments = request.without(*OWN_OPTIONS)
    with planning(environment, installer, request, keeps_torch) as planner:
        planner.target.is_lazy = lazy_folder.is_asked_for(request)
        had_torch = planner.target.installed().get("torch")
        earlier = had_torch.version if had_torch else None
        runs = carry_out(planner, lambda running: planner.plan(arguments, running))
    torch = planner.target.installed().get("torch")
    if torch and earlier and torch.version != earlier:
        say("torch has changed. `opkiln repair` rebuilds what was built for the earlier one")
    finish(planner, runs, is_quiet=not keeps_torch)


def _installed_builds(planner: Planner, known: set[str]) -> Iterator[origin.Origin]:
    """A request's packages that were built here before, and that the installer therefore skips."""
    target = planner.target
    installed, named = target.installed(), list(target.request.named)
    for name in named if target.request.has("--no-deps") else with_dependencies(named, installed):
        package = installed.get(name)
        if package and name not in known and name != "torch":
            made = recipe.read(package)
            if "settings" in made or (package.has_local_tag and not package.origin):
                yield origin.of_installed(target, package, made)


def write_wheels(environment: Environment, installer: Installer, request: Request) -> None:
    folder = Path(request.last("--wheel-dir") or ".")
    folder.mkdir(parents=True, exist_ok=True)
    arguments = request.without(*OWN_OPTIONS)
    with planning(environment, installer, request) as planner:
        planner.wheels.makes_wheels_to_keep = True
        planner.target.variables.update(NOTHING_IS_INSTALLED)
        runs: list[InstallerRun] | None = None
        while runs is None:
            with contextlib.suppress(StartOver), contextlib.ExitStack() as running:
                runs = planner.plan(arguments, running)
                known = {package.name for run in runs for package in run.resolution.incoming}
                for where in _installed_builds(planner, known):
                    resolution = planner.resolve_alone(where, running)
                    runs.append(planner.get_wheels(InstallerRun(resolution)))
        wheels = [wheel for run in runs for wheel in run.wheels.values() if wheel]
        for wheel in wheels:
            print(f"Wrote {wheel_file.write_compressed(wheel, folder)}")
    _native.await_uploads()
    if not wheels:
        print("Nothing needs to be built: the index has a wheel that fits for every package.")
