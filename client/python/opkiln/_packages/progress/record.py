"""What one build did, as it is kept. docs/contributing/formats.md describes the fields."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

VERSION = 1
CACHES = ("local cache", "remote cache")
OUTCOMES = {
    "built": "took {}",
    "failed": "failed after {}",
    "interrupted": "was interrupted after {}",
    "unfinished": "is still running, or was killed after {}",
}
WORKING_STAGES = ("compiling", "precompiling")
# What a job in each of the other stages waits for.
AWAITED = {
    "queue": "its turn",
    "core": "a core",
    "memory": "memory",
    "header": "torch's precompiled header",
    "other build": "the same compile in another build",
}


@dataclass
class Job:
    """One compile or hit, of a file or a merged group. Times count from the build's start."""

    files: list[str]
    stages: list[tuple[str, float]] = field(default_factory=list)  # Each with its start.
    end: float | None = None
    origin: str = ""
    executor: str = ""
    by_clang: bool = False
    compile_seconds: float = 0  # For a hit, those that it once took.
    peak_bytes: int = 0

    @property
    def title(self) -> str:
        more = len(self.files) - 1
        return f"{self.files[0]} and {more} more" if more else self.files[0]

    @property
    def stage(self) -> str:
        return self.stages[-1][0] if self.stages else ""

    def seconds_in_stage(self, now: float) -> float:
        return max(now - self.stages[-1][1], 0)


@dataclass
class Record:
    package: str
    started: float  # Since the epoch.
    outcome: str = "unfinished"
    error: str = ""  # What a failed one ended with.
    seconds: float = 0
    files: dict[str, int] = field(default_factory=dict)  # How many have each origin.
    saved_seconds: float = 0
    restarts: list[float] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    memory: list[tuple[float, int]] = field(default_factory=list)  # Of all compilers together.

    def encode(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @staticmethod
    def decode(text: str) -> Record:
        """Raises ValueError for another version, or for damage."""
        try:
            stored = json.loads(text)
            if stored.pop("version") != VERSION:
                raise ValueError("another release wrote it")
            record = Record(**stored)
            record.jobs = [Job(**job) for job in stored["jobs"]]
            record.restarts = list(map(float, record.restarts))
            record.memory = [(float(at), int(count)) for at, count in record.memory]
            if record.outcome not in (*OUTCOMES, *CACHES):
                raise KeyError(record.outcome)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("it is damaged") from error
        return record
