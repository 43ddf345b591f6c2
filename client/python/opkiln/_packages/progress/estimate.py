"""How long a build still takes, from its files' earlier times and those of their like."""

from __future__ import annotations

import collections
import heapq
import statistics
from typing import Iterable, NamedTuple, Sequence

from opkiln._packages.progress.record import CACHES, Job, Record
from opkiln._packages.progress.state import File, Progress

# A package's files differ a hundredfold, so fewer say nothing of the others.
_FEWEST_SAMPLES = 3
_OUTLIER_FACTOR = 4  # A file that takes so much longer than the next is taken for the only one.


def _kind(names: Sequence[str]) -> str:
    return "merged" if len(names) > 1 else "CUDA" if names[0].endswith(".cu") else "C++"


class Task(NamedTuple):
    names: tuple[str, ...]
    elapsed: float = 0
    share: float = 1  # How likely it is to need a compile.


class Estimator:
    def __init__(self, progress: Progress, earlier: Iterable[Record]) -> None:
        """`earlier` has the package's builds, the latest last."""
        self._progress = progress
        jobs = [job for record in earlier for job in record.jobs if job.compile_seconds]
        self._usual = {tuple(job.files): job.compile_seconds for job in jobs}
        self._shares = {
            it: job.compile_seconds / len(job.files) for job in jobs for it in job.files
        }

    def usual_seconds(self, job: Job) -> float | None:
        return self._usual.get(tuple(job.files))

    def _earlier_seconds(self, names: Sequence[str]) -> float | None:
        """Also for files that were grouped otherwise then."""
        if tuple(names) in self._usual:
            return self._usual[tuple(names)]
        is_known = all(name in self._shares for name in names)
        return sum(self._shares[name] for name in names) if is_known else None

    def _compiled(self) -> list[Job]:
        jobs = self._progress.record.jobs
        return [job for job in jobs if job.compile_seconds and job.origin not in CACHES]

    def _pace(self) -> float:
        """Other GPUs or a busy machine slow all files alike. Ten seconds' work barely tell."""
        pairs = [(it.compile_seconds, self._earlier_seconds(it.files)) for it in self._compiled()]
        known = [(now, then) for now, then in pairs if then]
        return (10 + sum(now for now, _ in known)) / (10 + sum(then for _, then in known))

    def _samples(self) -> dict[str, list[float]]:
        """The seconds for one file, in order, of each kind that has been seen often enough."""
        seen = collections.defaultdict(list)
        for job in self._progress.record.jobs:
            if job.compile_seconds:
                seen[_kind(job.files)].append(job.compile_seconds / len(job.files))
        samples = {kind: sorted(it) for kind, it in seen.items() if len(it) >= _FEWEST_SAMPLES}
        for each in samples.values():
            if each[-1] > _OUTLIER_FACTOR * each[-2]:
                each.pop()
        # Those of CUDA files are an upper bound for the others.
        return {**dict.fromkeys(["C++", "merged"], samples.get("CUDA", [])), **samples}

    def _tasks(self, files: Sequence[File]) -> tuple[list[Task], list[Task]]:
        """Those that run, and those that are to come."""
        progress, now = self._progress, self._progress.now()
        done = [file for file in progress.files() if file.origin]
        missed = (1 + sum(file.origin not in CACHES for file in done)) / (1 + len(done))
        running, coming, seen = [], [], set()
        for file in files:
            job = file.active_job
            if file.state == "done" or (identity := id(job or file.group or file)) in seen:
                continue
            seen.add(identity)
            names = tuple(job.files) if job else file.group or (file.name,)
            if job and job.stage == "compiling":
                running.append(Task(names, job.seconds_in_stage(now)))
            else:
                coming.append(Task(names, share=missed if file.state == "planned" else 1))
        return running, coming

    def seconds_for(self, files: Sequence[File], cores: int = 1) -> float | None:
        """Until those are done, on at least so many cores. None where it would be a wild guess."""
        running, coming = self._tasks(files)
        samples, pace = self._samples(), self._pace()
        whole, going = {}, collections.defaultdict(list)
        for task in running:
            kind, count = _kind(task.names), len(task.names)
            if earlier := self._earlier_seconds(task.names):
                whole[task] = earlier * pace
            elif seen := samples.get(kind):
                longer = [each for each in seen if each * count > task.elapsed]
                whole[task] = statistics.fmean(longer or seen[-1:]) * count
                going[kind].append(max(whole[task], task.elapsed) / count)
            else:
                return None
        # The short ones end first, so those that still run must count too.
        typical = {kind: statistics.fmean(it + going[kind]) for kind, it in samples.items() if it}
        for task in coming:
            if earlier := self._earlier_seconds(task.names):
                whole[task] = earlier * pace * task.share
            elif each := typical.get(_kind(task.names)):
                whole[task] = each * len(task.names) * task.share
            else:
                return None
        is_held_back = any(job.stage == "memory" for job in self._progress.active_jobs())
        lanes = len(running) if is_held_back else max(self._progress.most_at_once, cores)
        # The later a file is, the longer it is likely to go on.
        ends = [max(whole[it] - it.elapsed, (it.elapsed - whole[it]) / 2) for it in running]
        unknown = max((it.elapsed for it in running if it.elapsed > 1.5 * whole[it]), default=0)
        ends += [0] * (max(lanes, 1) - len(ends))
        heapq.heapify(ends)
        for task in coming:
            heapq.heapreplace(ends, ends[0] + whole[task])
        # Nothing says when a file ends that has outlasted all that was known of it.
        return None if unknown > max(ends) else max(ends)
