"""Adds to a wheel, whose libraries have stubs, all that building their deferred files takes."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from opkiln._packages import portability, wheel_file
from opkiln._packages.build import Build
from opkiln._packages.fit import runs_on
from opkiln._packages.installed import files_under
from opkiln._packages.lazy.folder import COMMAND, INPUTS, PLAN, VERSION, LazyFolder
from opkiln._packages.lazy.workspace import Workspace
from opkiln._packages.library import Library
from opkiln._packages.target import Target
from opkiln._system import PACKAGE
from opkiln._system.digests import digest_of
from opkiln._system.messages import UserError

_LAUNCHER_FOLDER = re.compile(r"/[^=,:]*?/opkiln/launchers/\w+")


def _essence(library: Path, copy: Path) -> bytes:
    """What `cmake --install --strip` leaves as it is."""
    shutil.copyfile(library, copy)
    Library(copy).set_run_path([])
    if strip := shutil.which("strip"):
        subprocess.run([strip, copy], capture_output=True)
    return copy.read_bytes()


def _is_as_linked(library: Path, linked: Path) -> bool:
    if library.read_bytes() == linked.read_bytes():
        return True
    copy = linked.with_suffix(".copy")
    return _essence(library, copy) == _essence(linked, copy)


class LazyWheel:
    """Make it of the libraries as they were built. Raises UserError if they cannot be finished."""

    def __init__(
        self, build: Build, target: Target, top: Path, libraries: Sequence[Library]
    ) -> None:
        self._build, self._target, self._top = build, target, top
        self._code = {it for library in libraries for it in library.targets()}
        self._links: dict[str, dict[str, Any]] = {}
        self._stripped: set[str] = set()
        described = {it: json.loads(it.read_bytes()) for it in build.deferrals.glob("*.json")}
        for library in libraries if described else ():
            contents, path = Path(library.path).read_bytes(), os.path.relpath(library.path, top)
            for file, link in described.items():
                if file.stem.encode() not in contents:
                    continue
                if not _is_as_linked(Path(library.path), file.with_suffix(".so")):
                    raise UserError(
                        f"its build changes {library.name}, or links it to a library with no soname"
                    )
                if ".data/" in path:
                    raise UserError(f"{library.name} is not installed among its modules")
                if len(contents) < file.with_suffix(".so").stat().st_size:
                    self._stripped.add(path)
                self._links[path] = link
                build.progress.outside_folders.update(link["read from"])
        if any(link not in self._links.values() for link in described.values()):
            raise UserError("its wheel does not have each library as it was linked")

    @property
    def has_stubs(self) -> bool:
        return bool(self._links)

    def _folders(self) -> dict[str, str]:
        """What becomes of the folders that the commands name. The innermost one decides."""
        build, target, links = self._build, self._target, self._links.values()
        lasting = portability.lasting_folders(target)
        kinds = dict.fromkeys(lasting, "kept")
        for folder in (folder for link in links for folder in link["folders"]):
            if folder != "/" and not portability.is_under(folder, lasting):
                kinds[folder] = "inputs"
        kinds.update(dict.fromkeys([str(build.root), str(target.work)], "inputs"))
        commands = [
            it for link in links for it in (link["link"], *(f["compile"] for f in link["files"]))
        ]
        toolkits = {
            it
            for each in commands
            for word in each["words"]
            for it in _LAUNCHER_FOLDER.findall(word)
        }
        toolkits.update(filter(None, [build.toolkit.get("CUDA_HOME")]))
        for folders, kind in ((toolkits, "toolkit"), (target.lent(), "site")):
            kinds = {it: was for it, was in kinds.items() if not portability.is_under(it, folders)}
            kinds.update(dict.fromkeys(folders, kind))
        return kinds

    def _describe(self, path: str, link: Mapping[str, Any]) -> dict[str, Any]:
        root, work = str(self._build.root), str(self._target.work)
        for command in (link["link"], *(file["compile"] for file in link["files"])):
            programs = command["variables"].get("PATH", os.defpath).split(os.pathsep)
            lasting = (it for it in programs if not portability.is_under(it, [work]))
            command["variables"]["PATH"] = os.pathsep.join(lasting)
        is_copy = path != next(it for it, other in self._links.items() if other is link)
        return {
            "path": path,
            "is_stripped": path in self._stripped,
            "row": wheel_file.record_row(path, self._top / path),
            "run_path": Library(self._top / path).raw_run_path,
            "files": [
                {**it, "source": os.path.relpath(it["source"], root)}
                for it in link["files"]
                if not is_copy
            ],
            **{key: link[key] for key in ("soname", "link", "objects", "forwarders")},
        }

    def _copies(self, folders: Mapping[str, str]) -> Iterator[tuple[Path, str, str]]:
        """Of what the commands read: each copy, its original, and the folder that decides on it."""
        copies = self._build.deferrals / "files"
        for copy in sorted(copies.rglob("*")):
            path = f"/{copy.relative_to(copies)}"
            around = (it for it in folders if portability.is_under(path, [it]))
            yield copy, path, max(around, key=len, default="")

    def _outside_files(self, folders: Mapping[str, str]) -> dict[str, str | None]:
        """Those of other packages, which may be upgraded. Any toolkit's will do."""
        named = [folder for link in self._links.values() for folder in link["folders"]]
        toolkits = [os.path.realpath(it) for it, kind in folders.items() if kind == "toolkit"]
        return {
            path if folders[folder] == "kept" else os.path.relpath(path, folder): digest_of(copy)
            for copy, path, folder in self._copies(folders)
            if folders.get(folder) in ("kept", "site") and copy.is_file()
            if portability.is_under(path, named)
            if not portability.is_under(os.path.realpath(path), toolkits)
        }

    def _write_inputs(self, archive: Path, folders: Mapping[str, str]) -> None:
        with zipfile.ZipFile(
            archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as inputs:
            for copy, path, folder in self._copies(folders):
                if folders.get(folder, "inputs") == "inputs":
                    inputs.write(copy, f"files{path}")
            for file in sorted(files_under(self._top)):
                name = str(file.relative_to(self._top))
                if name in self._links:
                    inputs.writestr(f"wheel/{name}", "")
                else:
                    inputs.write(file, f"wheel/{name}")

    def _rehearse(self, lazy: LazyFolder) -> None:
        """A link that needs more of the build's folders must fail now, and not after hours."""
        workspace = Workspace(lazy, self._target.new_folder("rehearsal"), is_rehearsal=True)
        deferred = dict.fromkeys(file.object for file in lazy.files)
        for library in lazy.plan["libraries"]:
            workspace.link(library, deferred, workspace.work / "rehearsal.so")

    def add_folder(self, site: str, stored: Mapping[str, Any] | None) -> None:
        """`stored` says how the whole wheel is to be cached. No library may change afterwards."""
        build, target, top = self._build, self._target, self._top
        environment, folders = target.environment, self._folders()
        torch = target.torch() if build.source.depends_on_torch or build.toolkit else None
        plan = {
            "version": VERSION,
            "name": build.source.name,
            "python": environment.python,
            "abi": environment.abi,
            "paths": list(dict.fromkeys([*environment.paths, site])),
            "torch": torch and [torch.version, torch.cuda, torch.commit],
            "gpus": [gpu for gpu in target.gpus if runs_on(self._code, gpu)],
            "root": str(build.root),
            "folders": folders,
            "outside_files": self._outside_files(folders),
            "private": portability.private_folders(build, target),
            "programs": [
                str(it.relative_to(top)) for it in files_under(top) if os.access(it, os.X_OK)
            ],
            "libraries": [self._describe(path, link) for path, link in self._links.items()],
            "stored": stored,
        }
        draft = target.new_folder("lazy") / build.lazy_name
        draft.mkdir()
        self._write_inputs(draft / INPUTS, folders)
        (draft / PLAN).write_text(json.dumps(plan, indent=1))
        # A job's own PYTHONPATH and start-up hooks are nothing to the builder.
        words = [environment.python, "-I", "-S", os.path.join(PACKAGE, "_cli", "lazy.py")]
        (draft / COMMAND).write_bytes(b"".join(os.fsencode(word) + b"\0" for word in words))
        self._rehearse(LazyFolder(draft))
        draft.rename(top / draft.name)
