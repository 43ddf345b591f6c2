"""Reads from a build system's own files which sources it is going to compile."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Iterator

_NINJA_PATH = r"((?:\$.|[^\s$:])+)"
_NINJA_RULE = re.compile(rf"^build {_NINJA_PATH}(?<=\.o): \S+ {_NINJA_PATH}", re.MULTILINE)
_CMAKE_PAIR = re.compile(r'^  "([^"]+)" "([^"]+\.o)"', re.MULTILINE)
_CMAKE_TARGETS = "CMakeFiles/TargetDirectories.txt"
_MOST_FOLDERS_UP = 8  # Make enters the folder of each target.


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _pairs_of_ninja(listing: Path) -> Iterator[tuple[str, str]]:
    for made, source in _NINJA_RULE.findall(_text(listing)):
        yield re.sub(r"\$(.)", r"\1", source), re.sub(r"\$(.)", r"\1", made)


def _pairs_of_makefiles(listing: Path) -> Iterator[tuple[str, str]]:
    for target in _text(listing).splitlines():
        yield from _CMAKE_PAIR.findall(_text(Path(target, "DependInfo.cmake")))


def _is_up_to_date(made: Path, source: Path) -> bool:
    with contextlib.suppress(OSError):
        return made.lstat().st_mtime_ns >= source.stat().st_mtime_ns
    return False


class Listings:
    def __init__(self) -> None:
        self._read: set[tuple[Path, int, int]] = set()

    def new_sources(self, directory: str) -> list[str]:
        """For a compile that runs in that folder. Each listing is read once."""
        here = Path(directory)
        places = [(here, "build.ninja", _pairs_of_ninja)]
        tops = [here, *here.parents][:_MOST_FOLDERS_UP]
        places += [(top, _CMAKE_TARGETS, _pairs_of_makefiles) for top in tops]
        for top, name, read_pairs in places:
            with contextlib.suppress(OSError):
                stat = (top / name).stat()
                # torch writes its file anew for each extension.
                if (version := (top / name, stat.st_mtime_ns, stat.st_size)) in self._read:
                    break
                self._read.add(version)
                return [
                    os.path.normpath(top / source)
                    for source, made in read_pairs(top / name)
                    if not _is_up_to_date(top / made, top / source)
                ]
        return []
