"""Shows a build while it runs and when it has ended, and has its log and record kept."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
from typing import Iterator, Sequence

from opkiln._packages.progress import summary
from opkiln._packages.progress.estimate import Estimator
from opkiln._packages.progress.logs import Log, earlier_builds
from opkiln._packages.progress.record import AWAITED, WORKING_STAGES, Job, Record
from opkiln._packages.progress.state import File, Progress
from opkiln._system.messages import UserError, duration, printable, say, size
from opkiln._system.status import Row, Status

_CUDA_FILES_OF_A_LONG_BUILD = 8
_SECONDS_OF_A_LONG_BUILD = 120
_SECONDS_WORTH_A_TIMELINE = 30
_SECONDS_BETWEEN_SAVES = 30
_SECONDS_FOR_A_PLAN_TO_SETTLE = 2
# What a file with no job waits for.
_AWAITED_IN_STATE = {
    "planned": "the build system",
    "started": "the cache's answer",
    "put off": "the link",
    "claimed": "grouping",
}


def _cores() -> int:
    asked = os.environ.get("MAX_JOBS", "")
    return int(asked) if asked.isdecimal() and int(asked) else len(os.sched_getaffinity(0))


def report_cached_wheel(package: str, title: str, cache: str, saved_seconds: float) -> None:
    saved = f", which saves a build of {duration(saved_seconds)}" if saved_seconds >= 1 else ""
    say(f"{printable(title)} is from the {cache}{saved}")
    Log(package).save(Record(package, time.time(), cache, saved_seconds=saved_seconds))


class Watcher:
    def __init__(self, progress: Progress, is_verbose: bool) -> None:
        self.log = Log(progress.record.package)
        self.status = Status(is_plain=is_verbose)
        self._progress, self._is_verbose = progress, is_verbose
        self._package = progress.record.package
        self._estimator = Estimator(progress, [])
        self._is_building = self._has_told_plan = False
        self._lazy_hints = {"count", "time"}  # Those that may still be given.
        self._saved_at = 0.0
        self._shape, self._shape_since = (0, 0), 0.0

    @contextlib.contextmanager
    def building(self, package: str) -> Iterator[None]:
        """Until its metadata was known, its name was a guess."""
        progress, outcome = self._progress, "interrupted"
        if package != self._package:
            self._package = progress.record.package = package
            self.log = Log(package)
        progress.begin()
        self._estimator = Estimator(progress, [it.record for it in earlier_builds(self._package)])
        self.log.keep()
        self._is_building = True
        self.log.save(progress.update_record())
        try:
            yield
            outcome = "built"
        except (UserError, OSError) as error:
            outcome, progress.record.error = "failed", str(error)
            raise
        except KeyboardInterrupt:
            if progress.has_compiled:
                say("interrupted. The files that are done stay in the cache for the next try")
            raise
        finally:
            self._is_building = False
            self.log.flush()
            self.log.save(progress.update_record(outcome))
        self._say_news()
        self._say_summary()

    def where_output_is(self) -> str:
        """The last line of a failure's message."""
        self.log.keep()
        self.log.flush()
        if not self._is_building:
            self.log.save(self._progress.update_record("failed"))
        if self.log.path is None:
            return "Its output could not be kept. -v shows it"
        return f"Its {'whole ' * self.log.is_whole}output is in {self.log.path}"

    def update(self, output: bytes) -> None:
        """With what the build has printed since the last call."""
        self.log.write(output)
        if self._is_verbose:
            sys.stderr.buffer.write(output)
            sys.stderr.flush()
        progress = self._progress
        progress.read_events()
        self._say_news()
        files, now = progress.files(), progress.now()
        if self._is_building and now - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._saved_at = now
            self.log.save(progress.update_record())
        if any(file.state != "done" for file in files):
            self._announce(files)
            self._show(files)
        else:
            doing = (
                "linking, or running its build scripts" if files else "running its build scripts"
            )
            self.status.show(f"{self._package}: {doing}, {duration(now)} so far")

    def _say_news(self) -> None:
        progress = self._progress
        self.log.write(
            "".join(f"opkiln: {text}\n" for text in progress.remarks).encode(errors="replace")
        )
        for text in [*progress.notices, *(progress.remarks if self._is_verbose else ())]:
            self.status.say("\n".join(map(printable, text.splitlines())))
        progress.notices.clear()
        progress.remarks.clear()

    def _say_summary(self) -> None:
        record, name = self._progress.record, printable(self._package)
        if not record.files:
            return
        lines = [f"{name}: {summary.counts(record.files)}, in {duration(record.seconds)}"]
        lines += [*summary.details(record), *summary.slowest(record)]
        if record.seconds >= _SECONDS_WORTH_A_TIMELINE and self.log.path:
            lines.append(f"`opkiln explain {name} --timeline {name}.html` draws this build.")
        self.status.say("\n  ".join(lines))

    def _is_count_whole(self, files: Sequence[File]) -> bool:
        """Make, or a script of the package's own, tells of each file only when it gets there."""
        return self._progress.has_plan or any(file.state == "queued" for file in files)

    def _announce(self, files: Sequence[File]) -> None:
        """Once the build has stopped adding files, and is still at work."""
        progress = self._progress
        if (shape := (len(files), len(progress.placeholders))) != self._shape:
            self._shape, self._shape_since = shape, progress.now()
        if progress.now() - self._shape_since < _SECONDS_FOR_A_PLAN_TO_SETTLE:
            return
        if not self._has_told_plan and self._is_count_whole(files):
            self._has_told_plan = True
            self._say_plan(files)
        if progress.is_lazy is False and self._lazy_hints:
            self._suggest_lazy(files)

    def _say_plan(self, files: Sequence[File]) -> None:
        cuda = sum(file.is_cuda for file in files)
        kinds = {"CUDA": cuda, "C or C++": len(files) - cuda}
        named = " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        log = f".\n  Its log is {self.log.path}" if self.log.path else ""
        plural = "s" * (len(files) > 1)
        self.status.say(f"{printable(self._package)} has {named} file{plural}{log}")

    def _suggest_lazy(self, files: Sequence[File]) -> None:
        """Again if its time becomes known later. Files from the cache get no placeholder."""
        put_off = [
            it
            for it in files
            if it.is_cuda
            and it.state in ("put off", "claimed", "queued")
            and not (it.active_job and it.active_job.stage in WORKING_STAGES)
        ]
        seconds = self._estimator.seconds_for(put_off, _cores()) if put_off else 0
        if seconds is None and "count" in self._lazy_hints:
            if len(put_off) < _CUDA_FILES_OF_A_LONG_BUILD:
                return
            self._lazy_hints.remove("count")
            gain = "would not wait for those that importing does not need, and"
        elif seconds is not None and seconds >= _SECONDS_OF_A_LONG_BUILD:
            self._lazy_hints.clear()
            gain = f"could save up to {duration(seconds)} now, as it"
        else:
            return
        self.status.say(
            f"{printable(self._package)} has {len(put_off)} CUDA file{'s' * (len(put_off) > 1)} yet"
            f" to compile. --lazy {gain} builds them when they are first called"
        )

    def _row(self, job: Job) -> Row:
        # With its seconds, since a clock that stands for a minute looks like a hang.
        minutes, seconds = divmod(round(job.seconds_in_stage(self._progress.now())), 60)
        elapsed = f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"
        if job.stage == "precompiling":
            return Row("torch's precompiled header", elapsed, "once for this torch")
        usual = self._estimator.usual_seconds(job)
        remarks = [f"usually {duration(usual)}"] if usual else []
        remarks += [f"on {job.executor}"] if job.executor else []
        return Row(job.title, elapsed, ", ".join(remarks))

    def _waits(self, files: Sequence[File]) -> str:
        stages = {job.stage for job in self._progress.active_jobs()}
        awaited = {
            **_AWAITED_IN_STATE,
            **({"claimed": "the choice of what to defer"} if self._progress.is_lazy else {}),
            "queued": AWAITED["memory" if "memory" in stages else "core"],
        }
        reasons = collections.Counter(
            AWAITED.get(job.stage) if (job := file.active_job) else awaited.get(file.state)
            for file in files
        )
        return ", ".join(f"{count} for {what}" for what, count in reasons.most_common() if what)

    def _show(self, files: Sequence[File]) -> None:
        progress = self._progress
        origins = collections.Counter(file.origin or "unfinished" for file in files)
        done, total = summary.done_and_total(origins)
        headline = f"{self._package}: {summary.counts(origins)}, {duration(progress.now())} so far"
        may_defer = progress.is_lazy and any(it.is_cuda and not it.origin for it in files)
        if self._is_count_whole(files) and not may_defer:
            left = self._estimator.seconds_for(files)
            headline += f", about {duration(left)} left" if left and left >= 1 else ""
        working = [job for job in progress.active_jobs() if job.stage in WORKING_STAGES]
        working.sort(key=lambda job: job.stages[-1][1])
        notes = [f"waiting: {waits}"] if (waits := self._waits(files)) else []
        if memory := progress.bytes_of_compilers():
            notes.append(f"the compilers hold {size(memory)}")
        self.status.show(headline, done / max(total, 1), list(map(self._row, working)), notes)
