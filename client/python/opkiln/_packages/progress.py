"""Follows the journal that the daemon writes for a build, and shows how far it is."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Iterable

from opkiln._packages.placeholders import Placeholder
from opkiln._system.messages import say

_SECONDS_BETWEEN_LOGGED_LINES = 20
_CUDA_FILES_OF_A_LONG_BUILD = 8
_OBJECT_RULE = re.compile(r"^build \S+\.o: .*?(\S+)(?: \|.*)?$", re.MULTILINE)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


class Progress:
    def __init__(self, journal: Path, package: str, files: Iterable[str]) -> None:
        self.outside_folders: set[str] = set()  # Those that its compiles read from.
        self.has_uncached_compile = False
        self.is_for_this_cpu = False
        self._has_object_of_clang = False
        self._failed: set[str] = set()
        self.placeholders: dict[str, Placeholder] = {}
        self.remarks: list[str] = []  # For -v, and not yet shown.
        self.is_lazy: bool | None = None  # False where it could have been.
        self._package = package
        self._file_names = set(map(os.path.basename, files))
        self._why_uncached = ""
        self._journal = journal
        self._read_bytes = 0
        self._started = self._done = self._hits = 0
        self._unstarted: set[str] = set()
        self._first_start = self._last_end = 0.0
        self._notices: set[str] = set()
        self._shown = ""
        self._shown_at = time.monotonic()

    @property
    def has_compiled(self) -> bool:
        return self._done > 0

    def may_blame_clang(self, error: str) -> bool:
        """Not for a compile that failed, since the build's own compiler has seen that file."""
        self._read_events()
        return self._has_object_of_clang and not any(name in error for name in self._failed)

    def start_over(self) -> None:
        self._read_events()
        self.placeholders.clear()
        self._unstarted.clear()
        self._started = self._done = self._hits = 0
        self._first_start = 0.0

    def _plan(self, directory: str, source: str) -> None:
        """Only ninja's file says what is to come, and torch writes one for each extension."""
        ninja = Path(directory, "build.ninja")
        if source not in self._unstarted and ninja.exists():
            sources = _OBJECT_RULE.findall(ninja.read_text("utf-8", "replace"))
            self._unstarted = set(sources) if source in sources else self._unstarted
        self._unstarted.discard(source)

    def _read_events(self) -> None:
        with self._journal.open("rb") as journal:
            journal.seek(self._read_bytes)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for event in map(json.loads, lines):
            self.outside_folders.update(event.get("outside", ()))
            self.is_for_this_cpu |= "native" in event
            self._has_object_of_clang |= "by Clang" in event
            if "failed" in event:
                self._failed.add(event["failed"])
            elif "started" in event:
                self._started += 1
                self._first_start = self._first_start or time.monotonic()
                self._plan(event["in"], event["started"])
            elif "placeholder" in event:
                self.placeholders[event["placeholder"]] = Placeholder(
                    event["source"], event["object"]
                )
            elif "apart" in event:
                self.remarks.append(f"{event['apart']} is compiled apart: {event['because']}")
            elif "left out" in event:
                self._started -= 1
            elif "done" in event:
                self._done += 1
                self._last_end = time.monotonic()
                self._hits += event["hit"]
                if "merged into" in event:
                    name = os.path.basename(event["done"])
                    self.remarks.append(f"{name} is part of {event['merged into']}")
            elif event.get("notice", "").startswith("a compile is not cached"):
                self._why_uncached = event["notice"]
            # The others are the test programs of CMake and its like.
            elif os.path.basename(event.get("uncached", "")) in self._file_names:
                self.has_uncached_compile = True
                self._show_once(self._why_uncached)
            else:
                self._show_once(event.get("notice", ""))

    def _show_once(self, notice: str) -> None:
        if notice and notice not in self._notices:
            self._notices.add(notice)
            self.erase()
            say(notice)

    def _line(self) -> str:
        total = self._started + len(self._unstarted)
        line = f"{self._package}: {self._done} of {total} files done, {self._hits} from the cache"
        if self._hits < self._done < total and not self.is_lazy:
            each = (self._last_end - self._first_start) / (self._done - self._hits)
            left = each * (total - self._done) - (time.monotonic() - self._last_end)
            line += f", about {_duration(left)} left" if left >= 1 else ""
        return line

    def erase(self) -> None:
        if os.isatty(2):
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _suggest_lazy(self) -> None:
        """Files from the cache get no placeholder."""
        count = sum(each.source.endswith(".cu") for each in self.placeholders.values())
        if self.is_lazy is False and count >= _CUDA_FILES_OF_A_LONG_BUILD and not self._unstarted:
            self.is_lazy = None
            self._show_once(
                f"{self._package} has {count} CUDA files to compile. --lazy would not wait for"
                " those that importing does not need, and builds them when they are first called"
            )

    def update(self, quietly: bool) -> None:
        known = len(self.placeholders)
        self._read_events()
        if len(self.placeholders) == known:
            self._suggest_lazy()
        line = self._line() if self._started else f"{self._package}: running its build scripts"
        if os.isatty(2) and not quietly:
            print(f"\r\x1b[Kopkiln: {line}", end="", file=sys.stderr, flush=True)
        elif line != self._shown and (
            time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LOGGED_LINES
        ):
            self._shown, self._shown_at = line, time.monotonic()
            say(line)

    def finish(self) -> None:
        self._read_events()
        self.erase()
        if self._started and self._line() != self._shown:
            say(self._line())
