"""What an install does about the lazy packages that it brings or finds."""

from __future__ import annotations

import os
from typing import Iterable

from opkiln._packages.installed import Distribution
from opkiln._packages.lazy import background, finishing, folder
from opkiln._packages.lazy.building import build_now
from opkiln._packages.lazy.folder import LazyFolder
from opkiln._packages.lazy.workspace import Workspace
from opkiln._packages.target import work_folder
from opkiln._system.messages import UserError, say


def go_on_in_background(packages: Iterable[Distribution]) -> None:
    for lazy in folder.unfinished(packages):
        count = len(lazy.remaining())
        background.start(lazy)
        meanwhile = ", and meanwhile in the background" if folder.background_jobs() else ""
        say(f"{lazy.name} has {count} files left. Each is built at its first call{meanwhile}")


def _finish(lazy: LazyFolder) -> None:
    if not lazy.open_for_building():
        raise UserError(
            f"{lazy.name} has files left to build, and you may not write to {lazy.path}."
        )
    say(f"finishing {lazy.name}, which has {len(lazy.remaining())} files left")
    with work_folder() as work:
        workspace = Workspace(lazy, work)
        files = [file for file in lazy.files if not lazy.of(file, "so").exists()]
        try:
            errors = build_now(workspace, files, "to finish it")
        except (UserError, OSError):
            if lazy.is_unfinished:  # Else the background build was first.
                raise
        if not lazy.is_unfinished:
            return
        for file in lazy.remaining():
            raise errors[file.source]
        finishing.make_whole(workspace)


def finish(packages: Iterable[Distribution]) -> list[str]:
    """Gives the names of those that were unfinished."""
    finished = []
    for package in packages:
        for lazy in folder.of_package(package):
            if lazy.is_unfinished:
                _finish(lazy)
                finished.append(package.name)
            if os.access(lazy.site, os.W_OK) and not finishing.remove_if_unused(lazy):
                background.start(lazy)
    return finished
