"""The installed packages that have shared libraries."""

from __future__ import annotations

import contextlib
import csv
import importlib.util
import json
import os
import re
import struct
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Iterator, NamedTuple

from opkiln._system.library import Library

# What a file that is no library, or a damaged one, raises.
UNREADABLE = (OSError, ValueError, IndexError, OverflowError, struct.error)
_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")


class Package(NamedTuple):
    name: str
    version: str
    source: list[str]  # What to tell the installer, to get it again.
    libraries: list[Library]


def _files_in_place(distribution: metadata.Distribution) -> Iterator[str]:
    """An editable package's libraries are among its sources, where no record lists them."""
    for name in filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split()):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.submodule_search_locations:
            yield from map(str, Path(spec.origin).parent.rglob("*.so"))
        elif spec and spec.origin:
            yield spec.origin


def _libraries(distribution: metadata.Distribution, is_editable: bool) -> Iterator[Library]:
    record = distribution.read_text("RECORD")
    rows = csv.reader(line for line in (record or "").splitlines() if ".so" in line)
    files = [str(distribution.locate_file(row[0])) for row in rows]
    if is_editable or record is None:
        files += _files_in_place(distribution)
    for file in dict.fromkeys(files):
        is_for_another_python = ".cpython-" in os.path.basename(file) and not file.endswith(
            EXTENSION_SUFFIXES[0]
        )
        if _LIBRARY_NAME.search(file) and not is_for_another_python:
            with contextlib.suppress(*UNREADABLE):
                yield Library(file)


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_package(distribution: metadata.Distribution) -> Package:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_editable = origin.get("dir_info", {}).get("editable", False)
    name, version = distribution.metadata["Name"], distribution.version
    source = ["--no-binary", name, f"{name}=={version.partition('+')[0]}"]
    if "vcs_info" in origin:
        source = [f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"]
    elif "dir_info" in origin:
        source = ["--editable", origin["url"]] if is_editable else [origin["url"]]
    elif "archive_info" in origin and not origin["url"].partition("#")[0].endswith(".whl"):
        source = [origin["url"]]
    if "subdirectory" in origin:
        source[-1] += f"#subdirectory={origin['subdirectory']}"
    return Package(name, version, source, list(_libraries(distribution, is_editable)))


def installed_packages() -> list[Package]:
    """Of two with one name, only the one that an import would find."""
    packages: dict[str, Package] = {}
    for distribution in metadata.distributions():
        # A damaged record must not hide the other packages.
        with contextlib.suppress(*UNREADABLE, KeyError, AttributeError, TypeError):
            package = read_package(distribution)
            packages.setdefault(normal_name(package.name), package)
    return [package for _, package in sorted(packages.items()) if package.libraries]
