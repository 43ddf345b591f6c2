"""Lets a build put off its compiles until their link, and finds out where that does not work.

daemon/recipes/command/placeholder.hpp describes the folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import struct
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple

FAILED = "failed at its link: "
_IN_OPEN = 0x20
_EVENT = struct.Struct("iIII")  # The last is the length of the name that follows.
_MOST_RUNS = 2  # With placeholders.
_libc = ctypes.CDLL(None)


class Placeholder(NamedTuple):
    source: str
    object: str


class Placeholders:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.variables: dict[str, str] = {}  # For the run in progress.
        self._runs = 0
        self._watch = -1
        self._opened: set[str] = set()
        self._at_once: set[str] = set()
        self._linked_earlier: set[str] = set()
        self._holds_links = True

    @contextlib.contextmanager
    def offered(self, made: Mapping[str, Placeholder]) -> Iterator[None]:
        """For one run of the build, which fills `made`. Without inotify it gets none."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for name in ("watched", "claimed", "failed"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "at-once").write_bytes(os.fsencode("\n".join(["", *self._at_once, ""])))
        self._runs += 1
        self._opened = set()
        self._watch = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        watched = os.fsencode(self.folder / "watched")
        if self._runs <= _MOST_RUNS and _libc.inotify_add_watch(self._watch, watched, _IN_OPEN) > 0:
            self.variables = {"_OPKILN_PLACEHOLDERS": str(self.folder)}
            self.variables["_OPKILN_HOLDS_LINKS"] = "1" * self._holds_links
        try:
            yield
        finally:
            self.is_any_opened()
            self.variables = {}
            with contextlib.suppress(OSError):
                os.close(self._watch)
            for each in made.values():  # Also from a folder of the user's.
                with contextlib.suppress(OSError):
                    if os.readlink(each.object).startswith(str(self.folder)):
                        os.unlink(each.object)

    def is_any_opened(self) -> bool:
        """Whoever opens one takes it for an object, so nothing that the run makes is of use."""
        if not self.variables:
            return False
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self._watch, 1 << 16):
                while events:
                    end = _EVENT.size + _EVENT.unpack_from(events)[-1]
                    self._opened.add(os.fsdecode(events[_EVENT.size : end].rstrip(b"\0")))
                    events = events[end:]
                self._opened.discard("")  # The folder itself.
        return bool(self._opened)

    def _error_of(self, name: str) -> str:
        lines = (self.folder / "failed" / name).read_text("utf-8", "replace").splitlines()
        error = next((line for line in lines if "error" in line), "its compiler failed")
        return error.replace("opkiln: error: ", "")

    def reasons_to_run_again(self, made: Mapping[str, Placeholder], has_failed: bool) -> list[str]:
        """Why the run may have gone otherwise with real objects. The next one gets those."""
        claimed, failed = (set(os.listdir(self.folder / it)) for it in ("claimed", "failed"))
        if held := sorted(name.rpartition("-")[0] for name in self._opened - made.keys()):
            self._holds_links = False
            return [f"{name} was needed before the other extensions were linked" for name in held]
        # A build may compile a file only to see whether it can, or may not have come to its link.
        unlinked = {made[name].source for name in made.keys() - claimed}
        unlinked -= self._linked_earlier if has_failed else set()
        self._linked_earlier = {made[name].source for name in made.keys() & claimed}
        never = "had come to no link when the build failed" if has_failed else "is never linked"
        causes = dict.fromkeys(() if self._opened else unlinked, never)  # That cuts a run short.
        for name in failed:
            causes[made[name].source] = f"{FAILED}{self._error_of(name)}"
        for name in self._opened:
            causes[made[name].source] = "has an object that the build read, other than in a link"
        self._at_once |= unlinked | causes.keys()
        return [f"{os.path.basename(source)} {why}" for source, why in sorted(causes.items())]
