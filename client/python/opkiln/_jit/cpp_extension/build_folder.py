"""An extension's files in torch's build folder, where libraries look and $ORIGIN points.

Jobs with different builds may share the folder, and the dynamic loader goes by paths. So each build
is loaded by a name of its own, and torch's name for it is a link to the latest.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time

from opkiln._jit.cpp_extension.flags import temporary_beside

# Our files have this time. It shows that nobody wrote to one, and torch's ninja never takes such a
# file for an up-to-date build of its own.
_LONG_AGO = 1
_SECONDS_KEPT = 24 * 3600


def place(source: bytes, digest: str, directory: str, name: str, ending: str) -> str:
    """Returns the path of a copy of `source` that no other build will replace."""
    own = f"{directory}/{name}.opkiln-{digest[:16]}{ending}"
    status = _status(own)
    if status is None or status.st_mtime != _LONG_AGO:
        os.makedirs(directory, exist_ok=True)
        _remove_old_builds(directory, name)
        status = _copy(source, own)
    usual = f"{directory}/{name}{ending}"
    latest = _status(usual)
    if latest is None or not os.path.samestat(latest, status):
        with temporary_beside(usual) as temporary:
            try:
                os.link(own, temporary)
            except OSError:
                _copy(own, temporary)
    return own


def by_usual_name(own: str, digest: str, file_name: str) -> str:
    """A path to the same file that ends in torch's name for it."""
    link = f"{os.path.dirname(own)}/opkiln-{digest[:16]}/{file_name}"
    if not os.path.islink(link):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        with temporary_beside(link) as temporary:
            os.symlink(f"../{os.path.basename(own)}", temporary)
    return link


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _copy(source: str | bytes, path: str) -> os.stat_result:
    with temporary_beside(path) as temporary:
        shutil.copyfile(source, temporary)
        os.chmod(temporary, 0o755)
        os.utime(temporary, (_LONG_AGO, _LONG_AGO))
        return os.stat(temporary)


def _remove_old_builds(directory: str, name: str) -> None:
    """A process that has loaded one keeps it."""
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):
            if (
                entry.name.startswith(f"{name}.opkiln-")
                and entry.stat().st_ctime < time.time() - _SECONDS_KEPT
            ):
                os.unlink(entry.path)
                shutil.rmtree(f"{directory}/{entry.name[len(name) + 1 :].partition('.')[0]}")
