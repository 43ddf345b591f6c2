"""Makes a change to an environment undoable, also after the process that made it is killed.

Before anything changes, a folder beside the packages gets a copy of each file that may be replaced,
and a journal of those and of the files that may appear. Deleting the journal is the commit.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from opkiln._packages.installed import distributions, files_under
from opkiln._system.locks import try_lock, wait_for_lock
from opkiln._system.messages import UserError, say
from opkiln._system.processes import uninterrupted

_VERSION = 1
_PREFIX = ".opkiln-journal-"
# The journal is touched far more often than this while an installer runs.
_SECONDS_OF_SILENCE = 2


class Change(NamedTuple):
    name: str
    removed: Iterable[Path] = ()  # The installer unlinks these, so a hard link keeps them.
    written: Iterable[Path] = ()  # It may write into one of these that exists.
    library_tree: str = ""  # A project's folder, in which any library may be written.


def _bytecode_of(files: Iterable[str]) -> Iterator[str]:
    stems: dict[str, set[str]] = {}
    for file in files:
        if file.endswith(".py"):
            stems.setdefault(os.path.dirname(file), set()).add(os.path.basename(file)[:-3])
    for folder, modules in stems.items():
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{folder}/__pycache__"):
                if name.partition(".")[0] in modules:
                    yield f"{folder}/__pycache__/{name}"


def _is_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def libraries_in_project(project: str) -> Iterator[str]:
    for parent, folders, names in os.walk(project):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(parent, name) for name in names if name.endswith(".so"))


def _folders_of(files: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in files:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


def _litter_in(folders: set[str], site: Path) -> set[str]:
    """What installers leave when they are killed: pip's renamed folders, and uv's drafts."""
    found = set()
    for parent in folders:
        with contextlib.suppress(OSError):
            for name in os.listdir(parent):
                tail = name.lstrip("-~.=%0123456789")
                is_ours = name[0] == "~" and any(
                    os.path.dirname(it) == parent and it.endswith(tail) for it in folders
                )
                is_draft = name.startswith(".tmp") and len(name) == len(".tmpXXXXXX")
                if is_ours or (
                    is_draft and (parent.startswith(str(site)) or parent.endswith("/bin"))
                ):
                    found.add(os.path.join(parent, name))
    return found


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


class Transaction:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._journal = folder / "journal.json"

    def _save(self, path: str, may_link: bool, number: int) -> None:
        backup = self._folder / str(number)
        with contextlib.suppress(OSError):  # As on another file system.
            if may_link and not path.endswith(".pth"):
                return os.link(path, backup, follow_symlinks=False)
        shutil.copy2(path, backup, follow_symlinks=False)

    def _record(self, changes: Iterable[Change]) -> None:
        numbers: dict[str, int] = {}
        entries: list[dict[str, Any]] = []
        for change in changes:
            removed = set(map(str, change.removed))
            removed.update(list(_bytecode_of(removed)))
            written = set(map(str, change.written))
            written.update(libraries_in_project(change.library_tree) if change.library_tree else ())
            saved = sorted(filter(_is_file, removed | written))
            for path in (path for path in saved if path not in numbers):
                numbers[path] = len(numbers)
                self._save(path, path in removed, numbers[path])
            created = [path for path in written if not os.path.lexists(path)]
            entries.append(
                {
                    "name": change.name,
                    "saved": {path: numbers[path] for path in saved},
                    "created": created,
                    "library_tree": change.library_tree,
                }
            )
        folders = _folders_of(path for it in entries for path in (*it["saved"], *it["created"]))
        caches = {f"{folder}/__pycache__" for folder in folders}
        journal = {
            "version": _VERSION,
            "changes": entries,
            "new_folders": [folder for folder in folders | caches if not os.path.isdir(folder)],
            "litter": sorted(_litter_in(folders, self._folder.parent)),
        }
        with open(self._folder / "draft", "w") as draft:
            json.dump(journal, draft)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, self._journal)

    def heartbeat(self) -> None:
        """Lets a recovery tell this install's packages from those that someone installed later."""
        os.utime(self._journal)

    def _undo_change(self, change: dict[str, Any]) -> None:
        saved, created = change["saved"], change["created"]
        infos = {it for it in _folders_of([*saved, *created]) if it.endswith(".dist-info")}
        for info in infos:  # uv unpacks a wheel's scripts and data here, and then moves them.
            _remove(f"{info[: -len('.dist-info')]}.data")
        strays = [str(path) for info in infos for path in files_under(Path(info))]
        strays += libraries_in_project(change["library_tree"]) if change["library_tree"] else ()
        for path in (*created, *strays, *_bytecode_of([*saved, *created])):
            if path not in saved and _is_file(path):
                os.unlink(path)
        for path, number in saved.items():
            if os.path.lexists(backup := self._folder / str(number)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                _remove(path)
                shutil.move(str(backup), path)

    def _was_installed_later(self, name: str) -> bool:
        later = distributions([self._folder.parent]).get(name)
        with contextlib.suppress(OSError):
            written = (later.info / "RECORD").stat().st_mtime if later else 0
            return written > self._journal.stat().st_mtime + _SECONDS_OF_SILENCE
        return False

    def _undo(self, is_recovery: bool) -> None:
        """It may be cut short and run again."""
        journal = json.loads(self._journal.read_text())
        if journal["version"] > _VERSION:
            raise UserError(f"a newer opkiln left {self._folder}. Run its `opkiln repair`.")
        changes = journal["changes"]
        folders = _folders_of(path for it in changes for path in (*it["saved"], *it["created"]))
        for path in _litter_in(folders, self._folder.parent) - set(journal["litter"]):
            _remove(path)
        for change in changes:
            if not (is_recovery and self._was_installed_later(change["name"])):
                self._undo_change(change)
        for folder in sorted(journal["new_folders"], reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _end(self, undo: bool, is_recovery: bool = False) -> None:
        with uninterrupted():
            if undo and self._journal.exists():
                self._undo(is_recovery)
            self._journal.unlink(missing_ok=True)
            shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def transaction(site: str, changes: Iterable[Change]) -> Iterator[Transaction]:
    """Undoes the changes unless the block ends well. Enter it while `site` is locked."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=site))
    current = Transaction(folder)
    with contextlib.ExitStack() as stack:
        try:
            try_lock(stack.enter_context(open(folder / "owner", "w")).fileno())
            current._record(changes)
            yield current
        except BaseException:
            current._end(undo=True)
            raise
        current._end(undo=False)


def _left_in(site: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(site), f"{_PREFIX}*"))


def _undo_abandoned(site: str) -> None:
    for folder in map(Path, _left_in(site)):
        with contextlib.suppress(FileNotFoundError), open(folder / "owner", "a") as owner:
            if try_lock(owner.fileno()):
                if (folder / "journal.json").exists():
                    say(f"undoing an install into {site} that was cut short")
                Transaction(folder)._end(undo=True, is_recovery=True)


@contextlib.contextmanager
def locked(site: str) -> Iterator[None]:
    """Excludes other installs into that folder, and first undoes any that was cut short."""
    path = os.path.join(site, ".opkiln-lock")
    os.makedirs(site, exist_ok=True)
    while True:
        with open(path, "a") as lock:
            wait_for_lock(lock.fileno(), f"waiting for another install into {site}")
            # Each holder removes the file, so this may be the lock of one that is gone.
            if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(lock.fileno())):
                try:
                    _undo_abandoned(site)
                    yield
                    return
                finally:
                    os.unlink(path)


def recover(sites: Iterable[str]) -> None:
    for site in sites:
        is_marked = _left_in(site) or os.path.exists(os.path.join(site, ".opkiln-lock"))
        if is_marked and os.access(site, os.W_OK):
            with locked(site):
                pass
