"""`opkiln explain PACKAGE`: what an install would take and compile, and what the last one did."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from opkiln._packages import install, origin
from opkiln._packages.installed import LIBRARY_NAME, distributions, read_libraries
from opkiln._packages.lazy import folder as lazy_folder
from opkiln._packages.lazy import report
from opkiln._packages.plan import Planner
from opkiln._packages.progress import logs, summary, timeline
from opkiln._packages.request import Request
from opkiln._packages.resolve import Incoming, Resolution
from opkiln._packages.resolver import NoSourceError
from opkiln._packages.source import Source
from opkiln._packages.stored_wheels import torch_identity
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer
from opkiln._system.messages import UserError, printable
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


def _print_build(build: logs.KeptBuild) -> None:
    record = build.record
    lines = [summary.outcome(record), *summary.details(record), *summary.slowest(record)]
    lines += [f"Its log is {build.log}"] if build.log else []
    print(f"The last time for {printable(record.package)}:", *lines, sep="\n  ", flush=True)


def _names(request: Request) -> list[str]:
    """Those that are known without asking an index."""
    folders = [it for it in request.values("") + request.values("--editable") if os.path.isdir(it)]
    paths = (os.path.abspath(it) for it in folders if it.startswith(".") or "/" in it)
    return [*request.named, *(Source(path, {}, {}, False, False).name for path in paths)]


def write_timeline(request: Request, file: Path) -> None:
    names = _names(request)
    if len(names) != 1:
        raise UserError("a timeline is of one package. Give its name or its folder.")
    builds = [build for build in logs.earlier_builds(names[0]) if build.record.jobs]
    if not builds:
        others = ", ".join(name for name in logs.built_packages() if name != names[0])
        raise UserError(
            f"you have no build of {names[0]} here that had files to compile. Install it first"
            + (f", or name one of {others}." if others else ".")
        )
    file.write_text(timeline.page(builds[-1].record), "utf-8")
    _print_build(builds[-1])
    print(f"Wrote {file}")


def explain(environment: Environment, installer: Installer, request: Request) -> bool:
    """Returns whether nothing would be built."""
    # This comes first, since uv would wait for a running build, and an index may lack the name.
    for name in dict.fromkeys(_names(request)):
        for build in logs.earlier_builds(name)[-1:]:
            _print_build(build)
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
