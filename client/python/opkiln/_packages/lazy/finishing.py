"""Turns a lazy package whose files are all built into the ordinary one, and stores its wheel."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, Mapping, Sequence

from opkiln import _native
from opkiln._packages import portability, recipe, transaction, wheel_file
from opkiln._packages.check import Checker
from opkiln._packages.installed import files_under, read_libraries
from opkiln._packages.lazy.building import place
from opkiln._packages.lazy.folder import INPUTS, PLAN, LazyFolder, is_locked
from opkiln._packages.lazy.workspace import Workspace
from opkiln._packages.library import Library
from opkiln._packages.request import Request
from opkiln._packages.stored_wheels import requirements_of
from opkiln._packages.target import Target
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer
from opkiln._system.messages import UserError, say


def _link_whole(workspace: Workspace, library: Mapping[str, Any], top: Path) -> Library:
    lazy, run_path = workspace.lazy, library["run_path"]
    objects = {file.object: lazy.of(file, "o") for file in lazy.files}
    room = ["-Xlinker", "-rpath", "-Xlinker", ":".join([*run_path, "$ORIGIN/room"])]
    (top / library["path"]).unlink()
    strip = ["-s"] if library.get("is_stripped") else []
    linked = workspace.link(library, objects, top / library["path"], [*room, *strip])
    linked.set_run_path(run_path)
    return linked


def _check(workspace: Workspace, top: Path, libraries: Sequence[Library]) -> None:
    plan = workspace.lazy.plan
    environment = Environment(plan["python"])
    environment.paths = plan["paths"]
    target = Target(environment, Installer(plan["python"], None), Request([]), workspace.work)
    target.build_for(plan["gpus"])
    target.variables["PYTHONPATH"] = os.pathsep.join(plan["paths"])
    with Checker(target) as checker:
        checker.require_gpu_code(plan["name"], libraries, target.gpus)
        checker.require_loading(libraries, [str(top)])


def _store(workspace: Workspace, top: Path) -> None:
    if stored := workspace.lazy.plan["stored"]:
        libraries = read_libraries(files_under(top), workspace.lazy.plan["abi"])
        details = {**stored["details"], **requirements_of(libraries)}
        path = wheel_file.pack(top, workspace.work / details["file_name"])
        # The package is whole, whether or not its wheel can be kept.
        try:
            _native.keep_wheel(stored["key"], details, str(path), stored["is_published"], 0)
        except _native.Error as error:
            say(str(error))


def _replace_libraries(lazy: LazyFolder, top: Path) -> None:
    libraries = {lazy.site / each["path"]: each for each in lazy.plan["libraries"]}
    drafts = {path: lazy.built / f"whole-{os.urandom(6).hex()}" for path in libraries}
    rows = {}
    for path, library in libraries.items():
        place(top / library["path"], drafts[path])
        rows[library["path"]] = wheel_file.record_row(library["path"], drafts[path])
    with transaction.locked(str(lazy.site)):
        if not lazy.is_unfinished or (package := lazy.owner()) is None:
            return
        for path, library in libraries.items():
            if wheel_file.record_row(library["path"], path) != library["row"]:
                raise UserError(f"{path} has been changed. Run `opkiln repair {lazy.name}`.")
        spent = [lazy.path / PLAN, lazy.path / INPUTS]
        change = transaction.Change(package.name, [*libraries, *spent, *files_under(package.info)])
        with transaction.transaction(str(lazy.site), [change]) as current:
            for path in libraries:
                # Another node's process could not read on in a file that has lost its last name.
                with contextlib.suppress(OSError):
                    os.link(path, drafts[path].with_suffix(".earlier"))
                drafts[path].replace(path)
            current.heartbeat()
            recipe.edit_record(package, rows)
            for path in spent:
                path.unlink()
    for made in lazy.built.glob("*.o"):
        made.unlink(missing_ok=True)


def make_whole(workspace: Workspace) -> None:
    """Another process may be doing the same, and whichever is first replaces the libraries."""
    lazy = workspace.lazy
    try:
        workspace.require_same_environment()
        top = workspace.inputs / "wheel"
        for name in lazy.plan["programs"]:
            (top / name).chmod(0o755)
        libraries = [_link_whole(workspace, each, top) for each in lazy.plan["libraries"]]
        private = [*lazy.plan["private"], str(workspace.work)]
        held = [portability.strip_folders(each.path, private) for each in libraries]
        _check(workspace, top, libraries)
        workspace.require_same_environment()
        if folder := next(filter(None, held), None):
            say(f"the wheel of {lazy.name} is not cached, since it holds the path {folder}")
        else:
            _store(workspace, top)
        _replace_libraries(lazy, top)
    except (UserError, OSError):
        if lazy.is_unfinished:
            raise


def remove_if_unused(lazy: LazyFolder) -> bool:
    """Of a finished package. A process that imported it earlier still loads files from there."""
    if is_locked(lazy.built / "users", without_locks=True):
        return False
    if lazy.owner() is None:
        return True
    with transaction.locked(str(lazy.site)):
        if not lazy.is_unfinished and (package := lazy.owner()):
            shutil.rmtree(lazy.path, ignore_errors=True)
            if not lazy.path.exists():  # NFS keeps a name for each file that is open.
                recipe.edit_record(package, {lazy.path.name: ""})
    return True
