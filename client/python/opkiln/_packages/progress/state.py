"""Follows the journal that the daemon writes for a build: its files, and the jobs for them."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
import time
from pathlib import Path
from typing import Any, Iterable

from opkiln._packages.placeholders import Placeholder
from opkiln._packages.progress.listings import Listings
from opkiln._packages.progress.record import CACHES, Job, Record

_COMPILED_ENDINGS = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
_MOST_MEMORY_POINTS = 4000


@dataclasses.dataclass(eq=False)
class File:
    """One compile that the build asks for. A source may have several."""

    name: str
    # In turn planned, started, put off, claimed by a link, queued and done. It may skip some.
    state: str = "planned"
    group: tuple[str, ...] = ()  # The names that it is queued with, if it is to be merged.
    queued_at: float = math.inf
    job: Job | None = None
    origin: str = ""

    @property
    def is_cuda(self) -> bool:
        return self.name.endswith(".cu")

    @property
    def active_job(self) -> Job | None:
        return self.job if self.job and self.job.end is None else None


class Progress:
    def __init__(self, journal: Path, package: str, root: Path, files: Iterable[str]) -> None:
        self.outside_folders: set[str] = set()  # Those that its compiles read from.
        self.has_compiled = self.has_uncached_compile = self.is_for_this_cpu = False
        self.placeholders: dict[str, Placeholder] = {}
        self.notices: list[str] = []  # Those not yet shown.
        self.remarks: list[str] = []  # Likewise, for -v.
        self.is_lazy: bool | None = None  # False where it could have been.
        self.has_plan = False  # Whether the build has told of its files in advance.
        self.most_at_once = 1
        self.record = Record(package, time.time())
        self._start = time.monotonic()
        self._journal, self._read_bytes = journal, 0
        self._roots = (f"{root}/", f"{os.path.realpath(root)}/")
        self._file_names = set(map(os.path.basename, files))
        self._listings = Listings()
        self._files: dict[str, list[File]] = {}
        self._merged: dict[str, list[str]] = {}
        self._active: dict[str, Job] = {}
        self._compiling: set[str] = set()
        self._bytes: dict[str, int] = {}
        self._earlier_runs: dict[tuple[str, ...], Job] = {}
        self._daemon = 0
        self._has_object_of_clang = False
        self._failed: set[str] = set()
        self._noticed: set[str] = set()
        self._why_uncached = ""

    def now(self) -> float:
        return time.monotonic() - self._start

    def begin(self) -> None:
        """Other packages may have been built since this one was asked for its metadata."""
        self.read_events()
        if not self.record.jobs:
            self._start, self.record.started = time.monotonic(), time.time()

    def files(self) -> list[File]:
        """Those of this run."""
        return [file for alike in self._files.values() for file in alike]

    def active_jobs(self) -> list[Job]:
        return list(self._active.values())

    def may_blame_clang(self, error: str) -> bool:
        """Not for a compile that failed, since the build's own compiler has seen that file."""
        self.read_events()
        return self._has_object_of_clang and not any(name in error for name in self._failed)

    def start_over(self) -> None:
        self.read_events()
        self.placeholders.clear()
        self._files.clear()
        self._listings, self.has_plan = Listings(), False
        self._earlier_runs = {tuple(it.files): it for it in self.record.jobs if it.compile_seconds}
        self.record.restarts.append(self.now())

    def update_record(self, outcome: str = "unfinished") -> Record:
        self.read_events()
        record = self.record
        record.outcome, record.seconds = outcome, self.now()
        origins = (file.origin or "unfinished" for file in self.files())
        record.files = dict(collections.Counter(origins))
        if outcome == "built":  # It has had no use for the rest.
            record.files.pop("unfinished", None)
        record.saved_seconds = sum(it.compile_seconds for it in record.jobs if it.origin in CACHES)
        return record

    def read_events(self) -> None:
        with self._journal.open("rb") as journal:
            journal.seek(self._read_bytes)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for event in map(json.loads, lines):
            if "job" in event:
                self._take_job_event(event)
            else:
                self._take_file_event(event)
                self._take_remark(event)

    def _name(self, source: str) -> str:
        """The same in every build of the package."""
        path = os.path.normpath(source)
        return next((path[len(it) :] for it in self._roots if path.startswith(it)), path)

    def _expect(self, sources: Iterable[str]) -> None:
        names = (self._name(each) for each in sources if each.endswith(_COMPILED_ENDINGS))
        for name, count in collections.Counter(names).items():
            alike = self._files.setdefault(name, [])
            alike += [File(name) for _ in range(count - len(alike))]
            self.has_plan = True

    def _move(self, source: str, state: str, *earlier: str) -> File | None:
        """The source's file that is in the first of the earlier states, if any is in one."""
        alike = self._files.get(self._name(source), ())
        found = [file for each in earlier for file in alike if file.state == each]
        if file := min(found, key=lambda it: it.active_job is not None, default=None):
            file.state = state
        return file

    def _take_file_event(self, event: dict[str, Any]) -> None:
        if "planned" in event:
            self._expect(event["planned"])
        elif source := event.get("started"):
            if not self._move(source, "started", "planned"):
                name = self._name(source)
                self._files.setdefault(name, []).append(File(name, "started"))
            self._expect(self._listings.new_sources(event["in"]))
        elif "placeholder" in event:
            self.placeholders[event["placeholder"]] = Placeholder(event["source"], event["object"])
            self._move(event["source"], "put off", "started")
        elif "claimed" in event:
            self._move(event["claimed"], "claimed", "put off")
        elif "queued" in event:
            group = tuple(map(self._name, event["queued"]))
            for source in event["queued"]:
                if file := self._move(source, "queued", "claimed", "queued"):
                    file.group = group if len(group) > 1 else ()
                    file.queued_at = round(self.now(), 3)
        elif "merged" in event:
            self._merged[event["merged"]] = event["from"]
        elif "again" in event:
            if file := self._move(event["again"], "queued", "done"):
                file.origin = ""
        elif "left out" in event:
            if file := self._move(event["left out"], "done", "claimed"):
                file.origin = "deferred"
        elif "uncached" in event:
            if file := self._move(os.path.join(event["in"], event["uncached"]), "done", "planned"):
                file.origin = "uncached"
        elif "done" in event:
            self._take_done(event["done"])

    def _take_done(self, source: str) -> None:
        self.has_compiled = True
        alike = self._files.get(self._name(source), ())
        asked = [it for it in alike if it.state in ("started", "claimed", "queued")]
        served = (it for it in asked if it.job and not it.active_job)
        if file := next(served, asked[0] if asked else None):
            file.state, file.origin = "done", file.job.origin if file.job else "uncached"

    def _take_remark(self, event: dict[str, Any]) -> None:
        self.outside_folders.update(event.get("outside", ()))
        self.is_for_this_cpu |= "native" in event
        if "failed" in event:
            self._failed.add(event["failed"])
        elif "apart" in event:
            self.remarks.append(f"{event['apart']} is compiled apart: {event['because']}")
        elif "merged into" in event:
            name = os.path.basename(event["done"])
            self.remarks.append(f"{name} is part of {event['merged into']}")
        elif event.get("notice", "").startswith("a compile is not cached"):
            self._why_uncached = event["notice"]
        # The others are the test programs of CMake and its like.
        elif os.path.basename(event.get("uncached", "")) in self._file_names:
            self.has_uncached_compile = True
            self._notice_once(self._why_uncached)
        else:
            self._notice_once(event.get("notice", ""))

    def _notice_once(self, notice: str) -> None:
        if notice and notice not in self._noticed:
            self._noticed.add(notice)
            self.notices.append(notice)

    def _new_job(self, event: dict[str, Any], at: float) -> Job | None:
        """None for a test program."""
        names = [self._name(each) for each in self._merged.get(event["of"], [event["of"]])]
        job, is_wanted = Job(names), False
        # What a build finds of its own earlier run was no gain from the cache.
        earlier = self._earlier_runs.get(tuple(names)) if event.get("origin") in CACHES else None
        for name in names:
            alike = self._files.get(name, ())
            asked = (it for it in alike if it.state in ("started", "claimed", "queued"))
            if file := min(asked, key=lambda it: it.job is not None, default=None):
                file.job, is_wanted = earlier or job, True
                if "stage" in event and file.queued_at < at:
                    job.stages = [("queue", file.queued_at)]
                file.queued_at = math.inf
        if earlier or not is_wanted:
            return None
        self.record.jobs.append(job)
        self._active[event["job"]] = job
        return job

    def _take_job_event(self, event: dict[str, Any]) -> None:
        key, at = event["job"], round(event["at"] - self._start, 3)
        self._has_object_of_clang |= event.get("by Clang", False)
        if event["daemon"] != self._daemon:  # The earlier one was killed.
            self._daemon = event["daemon"]
            for lost in list(self._active):
                self._end(lost, "stopped", at)
        job = self._active.get(key) or self._new_job(event, at)
        if job is None:
            return
        if "stage" in event:
            job.stages.append((event["stage"], at))
            job.executor = event.get("executor", "")
            (self._compiling.add if job.stage == "compiling" else self._compiling.discard)(key)
            self.most_at_once = max(self.most_at_once, len(self._compiling))
            self._note_memory(key, 0, at)
        elif "bytes" in event:
            job.peak_bytes = max(job.peak_bytes, event["bytes"])
            self._note_memory(key, event["bytes"], at)
        elif event["origin"] == "nowhere":
            has_failed = os.path.basename(event["of"]) in self._failed
            self._end(key, "failed" if has_failed else "stopped", at)
        else:
            job.compile_seconds, job.by_clang = event["compile ms"] / 1000, event["by Clang"]
            self._end(key, job.executor or event["origin"], at)

    def _end(self, key: str, origin: str, at: float) -> None:
        job = self._active.pop(key)
        job.origin, job.end = origin, at
        self._compiling.discard(key)
        self._note_memory(key, 0, at)

    def _note_memory(self, key: str, count: int, at: float) -> None:
        if self._bytes.pop(key, 0) == count == 0:
            return
        if count:
            self._bytes[key] = count
        points = self.record.memory
        points.append((at, sum(self._bytes.values())))
        if len(points) > _MOST_MEMORY_POINTS:
            pairs = zip(points[:-1:2], points[1::2])
            points[:-1] = [(first[0], max(first[1], second[1])) for first, second in pairs]

    def bytes_of_compilers(self) -> int:
        return sum(self._bytes.values())
