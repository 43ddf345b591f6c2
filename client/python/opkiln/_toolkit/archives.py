"""NVIDIA's archives, the only source of nvcc 11. Each is checked against its release's list."""

from __future__ import annotations

import hashlib
import http.client
import json
import os
import platform
import tarfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import Iterable

from opkiln._toolkit import ToolkitError
from opkiln._toolkit.folder import Folder

SITE = "https://developer.download.nvidia.com/compute/cuda/redist"
# The last release of each version that has archives.
RELEASES = {
    "11.4": "11.4.4",
    "11.5": "11.5.2",
    "11.6": "11.6.2",
    "11.7": "11.7.1",
    "11.8": "11.8.0",
}


def _download(folder: Folder, name: str, file: Path) -> str:
    """Returns its SHA-256."""
    url, digest = f"{SITE}/{name}", hashlib.sha256()
    try:
        with urllib.request.urlopen(url, timeout=60) as reply, file.open("wb") as output:
            size = int(reply.headers.get("Content-Length", 0))
            while chunk := reply.read(1 << 20):
                output.write(chunk)
                digest.update(chunk)
                fraction = output.tell() / size if size else None
                folder.show_progress(f"downloading {PurePosixPath(name).name}", fraction)
    except (OSError, http.client.HTTPException) as error:
        raise ToolkitError(
            f"cannot download {url}: {error}. Check the network, and https_proxy if you need one."
        ) from error
    return digest.hexdigest()


def _unpack(file: Path, place: Path) -> None:
    """Every archive has one top folder, and what they hold forms one tree."""

    def inner(name: str) -> str:
        return str(PurePosixPath(*PurePosixPath(name).parts[1:]))

    root = place.resolve()
    with tarfile.open(file) as archive:
        # Python's own filter is missing before 3.12, so the check below stands in for it.
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            member.name = inner(member.name)
            member.linkname = inner(member.linkname) if member.islnk() else member.linkname
            for name in (member.name, member.linkname if member.islnk() else "."):
                if root not in ((root / name).resolve() / "file").parents:
                    raise ToolkitError(f"{name} would lie outside the toolkit. Tell NVIDIA.")
            member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
            archive.extract(member, root)


def install_parts(folder: Folder, place: Path, cuda: str, parts: Iterable[str]) -> Path:
    file, listing = folder.scratch / "download", f"redistrib_{RELEASES[cuda]}.json"
    system = "linux-sbsa" if platform.machine() == "aarch64" else "linux-x86_64"
    _download(folder, listing, file)
    try:
        release = json.loads(file.read_bytes())
        archives = {
            release[p][system]["relative_path"]: release[p][system]["sha256"] for p in parts
        }
    except (ValueError, LookupError, TypeError) as error:
        raise ToolkitError(
            f"{SITE}/{listing} is not a list of the archives for {system} ({error!r}). Check"
            " whether a proxy answers in its place."
        ) from error
    place.mkdir()
    for name, expected in archives.items():
        if (actual := _download(folder, name, file)) != expected:
            raise ToolkitError(
                f"{SITE}/{name} has the SHA-256 {actual}, and NVIDIA lists {expected}. It was cut"
                " short or changed on the way; try again."
            )
        _unpack(file, place)
    return place
