"""`opkiln explain PACKAGE`: what an install would take and compile, and why."""

from __future__ import annotations

import contextlib

from opkiln._packages import install, origin
from opkiln._packages.installed import LIBRARY_NAME, distributions, read_libraries
from opkiln._packages.lazy import folder as lazy_folder
from opkiln._packages.lazy import report
from opkiln._packages.plan import Planner
from opkiln._packages.request import Request
from opkiln._packages.resolve import Incoming, Resolution
from opkiln._packages.resolver import NoSourceError
from opkiln._packages.source import Source
from opkiln._packages.stored_wheels import torch_identity
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer
from opkiln._toolkit import commands


def _explain_source(planner: Planner, title: str, source: Source) -> bool:
    stored = planner.wheels.stored(source)
    if record := stored.first_fitting():
        place = "local" if record["is_local"] else "remote"
        print(f"{title} would be taken from the {place} cache, {record['size'] / 1e6:.1f} MB.")
        return True
    kinds = {"CUDA": [".cu"], "C or C++": [".c", ".cc", ".cpp", ".cxx"]}
    counts = {
        name: sum(it.endswith(tuple(ends)) for it in source.files) for name, ends in kinds.items()
    }
    files = " and ".join(f"{count} {name}" for name, count in counts.items() if count)
    print(
        f"{title} would be built from its source"
        + (f", whose tree holds {files} files." if files else ".")
    )
    reason = stored.describe_nearest() or f"no cache has a wheel of {source.name}"
    print(f"  {reason[0].upper()}{reason[1:]}.")
    torch = planner.target.torch() if source.may_use_cuda else None
    if torch and torch.cuda:
        toolkit = commands.find_for(torch)
        state = f"is in {toolkit.path}" if toolkit else "would be downloaded first"
        print(f"  Its toolkit, CUDA {torch.cuda}, {state}.")
    return False


def _explain(
    planner: Planner, resolution: Resolution, package: Incoming, running: contextlib.ExitStack
) -> bool:
    title = f"{package.name} {package.version}"
    if package.source:
        return _explain_source(planner, title, package.source)
    files = resolution.unpack(package, LIBRARY_NAME.search)
    fault = planner.misfit(read_libraries(files, planner.target.environment.abi))
    if fault is None:
        print(f"{title} would be installed from its wheel, with nothing to compile.")
        return True
    print(f"The wheel of {title} {fault}.")
    try:
        where = origin.in_index(planner.target, package.name, package.version)
        (other,) = planner.resolve_alone(where, running).incoming
    except NoSourceError as error:
        print(f"  It cannot be built, since {error}.")
        return False
    return bool(other.source and _explain_source(planner, title, other.source))


def _explain_lazy_packages(environment: Environment, request: Request) -> bool:
    """Gives whether all that the request names are installed lazily."""
    installed = distributions(environment.paths)
    named = lazy_folder.unfinished(installed[name] for name in request.named if name in installed)
    for lazy in named:
        print(f"{lazy.name} {report.summary(lazy)}.")
        for file in lazy.remaining():
            print(f"  {file.source}{' (failed)' if lazy.failure(file) else ''}")
        print(*report.problems(lazy), f"`opkiln install {lazy.name}` finishes it.", sep="\n")
    return bool(named) and len(named) == len(request.named)


def explain(environment: Environment, installer: Installer, request: Request) -> bool:
    """Returns whether nothing would be built."""
    if _explain_lazy_packages(environment, request):
        return False
    arguments = [*request.without(*install.OWN_OPTIONS), "--no-deps", "--force-reinstall", "-q"]
    with install.planning(environment, installer, request) as planner:
        target, planner.wheels.never_builds = planner.target, True
        target.variables.update(install.NOTHING_IS_INSTALLED)
        with contextlib.ExitStack() as running:
            resolution = planner.resolve(arguments, running)
            gpus = " ".join(target.gpus) or "no GPU in particular"
            print(f"For torch {torch_identity(target)}, {environment.abi} and {gpus}:")
            packages = resolution.incoming if resolution else []
            return all(
                [resolution and _explain(planner, resolution, it, running) for it in packages]
            )
