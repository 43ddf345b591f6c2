"""`opkiln repair`, which gets each package again as it was got, for the torch that is here now."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Mapping, Sequence

from opkiln._packages import install, normal_name, origin, recipe
from opkiln._packages.installed import Distribution, distributions
from opkiln._packages.plan import InstallerRun, Planner
from opkiln._packages.request import INDEX_OPTIONS, Request
from opkiln._packages.resolver import NoSourceError
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer
from opkiln._system.messages import UserError, say


def _replayed_request(given: Request, made: Mapping[str, Any]) -> Request:
    """Indexes that are named now take the place of the recorded ones, which lack credentials."""
    arguments = [] if given.has(*INDEX_OPTIONS) else list(made.get("index_options", ()))
    for key, values in made.get("settings", {}).items():
        listed = values if isinstance(values, list) else [values]
        arguments += [f"--config-settings={key}={value}" for value in listed]
    request = Request([*arguments, *given.without("")])
    request.index_lines = [] if given.has(*INDEX_OPTIONS) else made.get("index_lines", [])
    return request


def _replay_variables(planner: Planner, given: Request, made: Mapping[str, Any]) -> None:
    target = planner.target
    for name, value in made.get("variables", {}).items():
        target.variables.setdefault(name, value)
    recorded = {} if given.has(*INDEX_OPTIONS) else made.get("index_variables", {})
    for name, value in recorded.items():
        if recipe.without_credentials(os.environ.get(name, "")) != value:
            target.variables[name] = value
    if made.get("gpus") and not given.has("--arch") and set(made["gpus"]) - set(target.gpus):
        target.build_for([*made["gpus"], *target.gpus])


def _matching_release(
    planner: Planner, package: Distribution, running: contextlib.ExitStack
) -> list[InstallerRun]:
    """For one that has no sdist, as torchvision has none. Each of its releases pins a torch."""
    runs = planner.plan([package.name, *planner.target.source_options()], running)
    if not any(each.name == package.name for run in runs for each in run.resolution.incoming):
        raise UserError("the index has no source of it, and no other release for this torch.")
    return runs


def _repair(
    environment: Environment, installer: Installer, given: Request, package: Distribution
) -> None:
    made = recipe.read(package)
    with install.planning(environment, installer, _replayed_request(given, made)) as planner:
        _replay_variables(planner, given, made)
        planner.judges_installed = False
        where = origin.of_installed(planner.target, package, made)

        def plan(running: contextlib.ExitStack) -> list[InstallerRun]:
            try:
                return [planner.get_wheels(InstallerRun(planner.resolve_alone(where, running)))]
            except NoSourceError as error:
                if package.origin or origin.release_of(package.version).count("+"):
                    raise UserError(f"{error}, {package.version}.") from None
                return _matching_release(planner, package, running)

        runs = install.carry_out(planner, plan)
    install.finish(planner, runs)


def repair(
    environment: Environment, installer: Installer, given: Request, names: Sequence[str]
) -> None:
    if not names:
        print("No installed package needs repair.")
    installed, failed = distributions(environment.paths), []
    for name in names:
        if normal_name(name) not in installed or normal_name(name) == "torch":
            cause = "is what others are built for" if name == "torch" else "is not installed"
            raise UserError(f"{name} {cause}. `opkiln doctor` lists what can be repaired.")
    for name in names:
        say(f"repairing {name}")
        try:
            _repair(environment, installer, given, installed[normal_name(name)])
        except UserError as error:
            say(f"{name} is left as it was: {error}")
            failed.append(name)
    if failed:
        raise UserError(f"could not repair {', '.join(failed)}, for the reasons above.")
