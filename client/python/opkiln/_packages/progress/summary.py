"""What a build did, in a few lines: what came from where, the time saved and the slowest files."""

from __future__ import annotations

import time
from typing import Mapping

from opkiln._packages.progress.record import CACHES, OUTCOMES, Job, Record
from opkiln._system.messages import duration, printable, size

_NOT_DONE = ("unfinished", "failed", "stopped")
_ORIGINS = {
    "compiled": "compiled here",
    "local cache": "from the local cache",
    "remote cache": "from the remote cache",
    "uncached": "compiled without the cache",
    "deferred": "deferred",
    "failed": "failed",
    "stopped": "stopped",
    "unfinished": "not done",
}
_SLOWEST_COUNT = 3


def describe_origin(origin: str) -> str:
    """Any other is an executor's name."""
    return _ORIGINS.get(origin, f"compiled on {origin}")


def done_and_total(origins: Mapping[str, int]) -> tuple[int, int]:
    total = sum(origins.values()) - origins.get("deferred", 0)
    return total - sum(origins.get(it, 0) for it in _NOT_DONE), total


def counts(origins: Mapping[str, int]) -> str:
    done, total = done_and_total(origins)
    hits = sum(origins.get(cache, 0) for cache in CACHES)
    return f"{done} of {total} files done, {hits} from the cache"


def _compiled_jobs(record: Record) -> list[Job]:
    """The slowest first."""
    jobs = (job for job in record.jobs if job.compile_seconds and job.origin not in CACHES)
    return sorted(jobs, key=lambda job: -job.compile_seconds)


def outcome(record: Record) -> str:
    when = time.strftime("%Y-%m-%d at %H:%M", time.localtime(record.started))
    if record.outcome in CACHES:
        return f"On {when}, its wheel came from the {record.outcome}."
    return f"Its build of {when} {OUTCOMES[record.outcome].format(duration(record.seconds))}."


def details(record: Record) -> list[str]:
    order = list(_ORIGINS)
    origins = sorted(record.files, key=lambda it: order.index(it) if it in order else 0.5)
    parts = [f"{record.files[origin]} {describe_origin(origin)}" for origin in origins]
    lines = [f"Files: {', '.join(parts)}."] if parts else []
    compiled = _compiled_jobs(record)
    if groups := [len(job.files) for job in compiled if len(job.files) > 1]:
        lines[-1] += f" {sum(groups)} were merged into {len(groups)}."
    if by_clang := sum(job.by_clang for job in compiled):
        lines[-1] += f" The embedded Clang compiled {by_clang}."
    failed = [job.title for job in record.jobs if job.origin == "failed"]
    if failed and record.outcome == "failed":
        lines.append(f"The last to fail was {printable(failed[-1])}.")
    if record.saved_seconds >= 1:
        lines.append(f"The cache saved {duration(record.saved_seconds)} of compiling.")
    if record.restarts:
        lines.append(f"The build ran {len(record.restarts) + 1} times.")
    return lines


def slowest(record: Record) -> list[str]:
    jobs = [job for job in _compiled_jobs(record)[:_SLOWEST_COUNT] if job.compile_seconds >= 1]
    lines = [
        f"  {duration(job.compile_seconds):>7} {size(job.peak_bytes) if job.peak_bytes else '':>7}"
        f"  {printable(job.title)}"
        for job in jobs
    ]
    return ["The slowest, with their memory:", *lines] if lines else []
