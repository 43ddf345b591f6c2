"""The packages in some import folders, read from their metadata. None of them is imported."""

from __future__ import annotations

import contextlib
import csv
import functools
import json
import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator

from opkiln._packages import normal_name
from opkiln._packages.library import Library

LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
_METADATA_ENDINGS = (".dist-info", ".egg-info", ".egg-link", ".egg")


def fields(metadata: str, name: str) -> list[str]:
    """The values of one header of a METADATA or PKG-INFO text."""
    headers = re.split(r"\r?\n\r?\n", metadata, maxsplit=1)[0]
    return [each.strip() for each in re.findall(rf"^{name}:(.*)", headers, re.M | re.I)]


def requirement_name(requirement: str) -> str:
    return normal_name(re.split(r"[^\w.-]", requirement.strip())[0])


def read_libraries(files: Iterable[str | Path], abi: str) -> list[Library]:
    libraries = []
    for file in dict.fromkeys(map(str, files)):
        name = os.path.basename(file)
        if LIBRARY_NAME.search(name) and (".cpython-" not in name or f".{abi}." in name):
            with contextlib.suppress(OSError, ValueError):
                libraries.append(Library(file))
    return libraries


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
        yield from (Path(parent, name) for name in (*names, *links))


class Distribution:
    def __init__(self, info: Path) -> None:
        self.info = info
        self.site = info.parent
        self.name = normal_name(re.split(r"-\d|\.(?:dist|egg)-(?:info|link)$", info.name)[0])

    def read(self, name: str) -> str:
        try:
            return (self.info / name).read_text("utf-8", "replace")
        except OSError:
            return ""

    @functools.cached_property
    def metadata(self) -> str:
        names = ("METADATA", "PKG-INFO", "EGG-INFO/PKG-INFO", "")
        return next(filter(None, map(self.read, names)), "")

    @property
    def version(self) -> str:
        return "".join(fields(self.metadata, "Version")[:1])

    @property
    def origin(self) -> dict[str, Any]:
        """What the installer recorded of one that came from no index."""
        try:
            return dict(json.loads(self.read("direct_url.json")))
        except (ValueError, TypeError):
            return {}

    @property
    def is_editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))

    @property
    def has_local_tag(self) -> bool:
        """No index takes a wheel with a plain linux tag, so it was built for one environment."""
        return "-linux_" in self.read("WHEEL")

    def recorded_files(self, containing: str = "") -> list[Path]:
        lines = (line for line in self.read("RECORD").splitlines() if line and containing in line)
        return [Path(os.path.normpath(self.site / row[0])) for row in csv.reader(lines)]

    def _top_level(self, folder: Path) -> Iterator[Path]:
        for name in filter(str.isidentifier, self.read("top_level.txt").split()):
            yield from files_under(folder / name)
            yield from folder.glob(f"{name}.*")

    def owned_files(self, scripts: str) -> list[Path]:
        """All that an installer may remove or change as it uninstalls this."""
        files = [*self.recorded_files(), *files_under(self.info), self.info]
        # A lazy package lists a folder.
        files += [file for folder in self.recorded_files(".lazy-") for file in files_under(folder)]
        if self.info.suffix != ".dist-info":
            listed = self.read("installed-files.txt").splitlines()
            files += [Path(os.path.normpath(self.info / line)) for line in listed]
            files += [*self._top_level(self.site), self.site / "easy-install.pth"]
            commands = re.findall(r"^([\w.-]+) *=", self.read("entry_points.txt"), re.M)
            files += [Path(scripts, name) for name in commands]
        return files

    def libraries(self, abi: str) -> list[Library]:
        files = self.recorded_files(".so")
        if self.is_editable:  # Its libraries are among its sources, where no record lists them.
            project = path_of_url(self.origin["url"])
            for folder in (self.site, project, project / "src", project / "python"):
                files += self._top_level(folder)
        elif self.info.suffix != ".dist-info":
            files += self._top_level(self.site)
        return read_libraries(files, abi)


def path_of_url(url: str) -> Path:
    from urllib.parse import unquote, urlsplit

    return Path(unquote(urlsplit(url).path))


def distributions(paths: Iterable[str | Path]) -> dict[str, Distribution]:
    """By normal name. Of two with one name, the one that an import would find."""
    found: dict[str, Distribution] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(path)):
                if name.endswith(_METADATA_ENDINGS) and not name.startswith("~"):
                    distribution = Distribution(Path(path, name))
                    found.setdefault(distribution.name, distribution)
    return found


def with_dependencies(names: Iterable[str], installed: dict[str, Distribution]) -> list[str]:
    """Those of `names` that are installed, and all that they require."""
    found = [name for name in names if name in installed]
    for name in found:
        for requirement in fields(installed[name].metadata, "Requires-Dist"):
            other = requirement_name(requirement)
            if other in installed and other not in found and "extra" not in requirement:
                found.append(other)
    return found
