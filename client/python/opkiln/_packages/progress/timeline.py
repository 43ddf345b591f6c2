"""Draws a build as one page that loads nothing and runs no script."""

from __future__ import annotations

import collections
import itertools
from html import escape
from typing import Callable, Iterator, Sequence

from opkiln._packages.progress import summary
from opkiln._packages.progress.record import AWAITED, CACHES, WORKING_STAGES, Job, Record
from opkiln._system.messages import duration, printable, size

_TICK_SECONDS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400)
_MOST_TICKS = 8
# Each kind of bar has a class of that name in the style.
_LEGEND = {
    "cuda": "CUDA",
    "host": "C or C++",
    "remote": "on another machine",
    "precompiling": "precompiling torch's headers",
    "failed": "failed or stopped",
    "retried": "failed, and compiled at a later try",
    **{stage.replace(" ", "-"): f"waits for {what}" for stage, what in AWAITED.items()},
}
_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #667080; --rule: #dde1e6 }
@media (prefers-color-scheme: dark) {
  :root { --page: #15181d; --ink: #e3e6ea; --faint: #98a1ad; --rule: #30363e }
}
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1300px; margin: 0 auto; padding: 16px 24px 48px }
h1 { font-size: 24px; margin: 8px 0 } h2 { font-size: 17px; margin: 28px 0 8px }
p { margin: 2px 0; overflow-wrap: anywhere }
pre { border-left: 3px solid #d1403a; padding: 4px 12px; overflow-x: auto }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; color: var(--faint); margin-bottom: 6px }
.legend i { display: inline-block; width: 18px; margin-right: 6px; vertical-align: middle }
.row { display: grid; grid-template-columns: 30% 1fr 72px; column-gap: 10px; font-size: 12px }
.row:not(.axis):hover, tr:hover { background: #8882 }
.name { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; direction: rtl }
.chart { margin-bottom: 10px } .chart .name { font-size: 14px }
.figure { color: var(--faint); white-space: nowrap }
.track { position: relative; min-height: 18px;
  background: linear-gradient(to right, var(--rule) 1px, transparent 1px) 0 0 / var(--tick) 100% }
.track i { position: absolute; top: 50%; transform: translateY(-50%); min-width: 2px }
.track b { position: absolute; height: 100%; border-left: 1px dashed #d1403a }
.axis { position: sticky; top: 0; z-index: 1; background: var(--page); color: var(--faint) }
.axis span { position: absolute; padding-left: 4px; white-space: nowrap }
@media (max-width: 800px) {
  body { padding: 8px } .row { grid-template-columns: 25% 1fr 60px; column-gap: 4px }
  .axis span:not(:nth-child(3n + 1)), :is(th, td):is(:nth-child(4), :nth-child(5)) { display: none }
  .chart .name { font-size: 12px; white-space: normal } .figure { white-space: normal }
}
i { height: 13px; border-radius: 2px }
.cuda { background: #3b7dd8 } .host { background: #2a9d8f } .remote { background: #8a63d2 }
.precompiling { background: #8fb339 } .failed { background: #d1403a }
.retried { background: #d9a5a2 }
.queue, .core, .memory, .header, .other-build { height: 4px }
.queue { background: #8884 } .core { background: #8b94a1 } .memory { background: #e8912d }
.header { background: #8fb339 } .other-build { background: #d678b5 }
svg { display: block; width: 100%; height: 80px }
path { fill: currentColor; fill-opacity: .35; stroke: currentColor;
  vector-effect: non-scaling-stroke }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: 3px 10px 3px 0; border-bottom: 1px solid var(--rule); text-align: right;
  white-space: nowrap; vertical-align: top; font-variant-numeric: tabular-nums }
:is(th, td):nth-child(-n + 2) { text-align: left; white-space: normal }
td:first-child { overflow-wrap: anywhere; min-width: 9em }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _precise(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))


def _spans(job: Job, last: float) -> Iterator[tuple[str, float, float]]:
    """Each stage with its start and end. `last` ends a job that the record left running."""
    ends = [*(start for _, start in job.stages[1:]), last if job.end is None else job.end]
    return ((stage, start, end) for (stage, start), end in zip(job.stages, ends))


def _kind(job: Job, stage: str) -> str:
    if stage != "compiling":
        return stage.replace(" ", "-")
    if job.origin in ("failed", "stopped"):
        return "failed"
    return "remote" if job.executor else "cuda" if job.files[0].endswith(".cu") else "host"


def _row(name: str, track: str, figure: str, style: str = "", tip: str = "") -> str:
    return (
        f'<div class="row {style}"><div class="name" title="{tip}"><bdi>{_text(name)}</bdi></div>'
        f'<div class="track">{track}</div><div class="figure">{figure}</div></div>'
    )


class _Page:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._seconds = max(record.seconds, 0.1)
        fitting = (it for it in _TICK_SECONDS if self._seconds / it <= _MOST_TICKS)
        self._tick = next(fitting, _TICK_SECONDS[-1])
        self._drawn = sorted((job for job in record.jobs if job.stages), key=self._start_of_work)
        self._kinds: set[str] = set()
        self._succeeded = {name for job in record.jobs if job.compile_seconds for name in job.files}

    def _was_retried(self, job: Job) -> bool:
        return job.origin == "failed" and self._succeeded.issuperset(job.files)

    def _percent(self, seconds: float) -> str:
        return f"{100 * seconds / self._seconds:.3f}%"

    def _start_of_work(self, job: Job) -> float:
        return next((at for stage, at in job.stages if stage in WORKING_STAGES), self._seconds)

    def _seconds_in(self, job: Job, stages: Sequence[str]) -> float:
        spans = _spans(job, self._seconds)
        return sum(end - start for stage, start, end in spans if stage in stages)

    def _axis(self) -> str:
        unit, name = (3600, "h") if self._tick >= 3600 else (60, "min")
        unit, name = (1, "s") if self._tick < 60 else (unit, name)
        ticks = range(0, int(self._seconds) + 1, self._tick)
        labels = (
            f'<span style="left:{self._percent(at)}">{at // unit} {name}</span>' for at in ticks
        )
        return _row("", "".join(labels), "", "axis")

    def _chart(
        self, name: str, steps: Sequence[tuple[float, int]], spell: Callable[[int], str], color: str
    ) -> str:
        """Each step has a time, and the value from then on."""
        most = max((value for _, value in steps), default=0)
        if not most:
            return ""
        path = "".join(
            f"H{1000 * at / self._seconds:.1f}V{100 - 98 * value / most:.1f}" for at, value in steps
        )
        drawing = (
            f'<svg viewBox="0 0 1000 100" preserveAspectRatio="none" color="{color}" role="img"'
            f' aria-label="{name}"><path d="M0 100{path}H1000V100Z"/></svg>'
        )
        return _row(name, drawing, f"up to {spell(most)}", "chart")

    def _compilers_at_once(self) -> list[tuple[float, int]]:
        changes: dict[float, int] = collections.Counter()
        for job in self._drawn:
            for stage, start, end in _spans(job, self._seconds):
                changes[start] += stage in WORKING_STAGES
                changes[end] -= stage in WORKING_STAGES
        times = sorted(changes)
        return list(zip(times, itertools.accumulate(changes[at] for at in times)))

    def _bars(self, job: Job) -> str:
        bars = [f'<b style="left:{self._percent(at)}"></b>' for at in self._record.restarts]
        for stage, start, end in _spans(job, self._seconds):
            # Every job passes through a wait, if only for a moment.
            if stage in WORKING_STAGES or end - start > max(self._seconds / 500, 0.05):
                is_retried = stage == "compiling" and self._was_retried(job)
                self._kinds.add(kind := "retried" if is_retried else _kind(job, stage))
                place = f"left:{self._percent(start)};width:{self._percent(end - start)}"
                tip = _text(f"{_LEGEND.get(kind, kind)}: {_precise(end - start)}")
                bars.append(f'<i class="{_text(kind)}" style="{place}" title="{tip}"></i>')
        worked = _precise(self._seconds_in(job, WORKING_STAGES))
        return _row(job.title, "".join(bars), worked, tip="\n".join(map(_text, job.files)))

    def _over_time(self) -> list[str]:
        if not self._drawn:
            return []
        rows = list(map(self._bars, self._drawn))
        keys = [
            f'<span><i class="{kind}"></i>{_text(meaning)}</span>'
            for kind, meaning in _LEGEND.items()
            if kind in self._kinds
        ]
        keys += ["<span>dashes: the build starts over</span>"] * bool(self._record.restarts)
        return [
            f'<h2>Over time</h2><div class="legend">{"".join(keys)}</div>',
            f'<div style="--tick:{self._percent(self._tick)}">{self._axis()}',
            self._chart("Compilers at once", self._compilers_at_once(), str, "#3b7dd8"),
            self._chart("Their memory", self._record.memory, size, "#e8912d"),
            *rows,
            "</div>",
        ]

    def _table_row(self, job: Job) -> str:
        origin = summary.describe_origin(job.origin or "unfinished")
        origin += ", then tried again" * self._was_retried(job)
        waited = self._seconds_in(job, list(AWAITED))
        cells = [
            "<br>".join(map(_text, job.files)),
            _text(origin + ", by Clang" * job.by_clang + ", merged" * (len(job.files) > 1)),
            "" if job.origin in CACHES else _precise(self._seconds_in(job, ["compiling"])),
            _precise(job.compile_seconds) if job.origin in CACHES else "",
            _precise(waited) if waited >= 0.1 else "",
            size(job.peak_bytes) if job.peak_bytes else "",
        ]
        return f"<tr><td>{'</td><td>'.join(cells)}</td></tr>"

    def _table(self) -> list[str]:
        def order(job: Job) -> tuple[float, float]:
            return -self._seconds_in(job, ["compiling"]), -job.compile_seconds

        heads = "</th><th>".join(["File", "Origin", "Took", "Saved", "Waited", "Memory"])
        rows = map(self._table_row, sorted(self._record.jobs, key=order))
        return [f"<h2>The slowest first</h2><table><tr><th>{heads}</th></tr>", *rows, "</table>"]

    def html(self) -> str:
        record = self._record
        error = record.error.splitlines()
        title = _text(f"{record.package}: {duration(record.seconds)}")
        lines = [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy"'
            " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{title}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{_text(record.package)}</h1>",
            *(f"<p>{_text(it)}</p>" for it in [summary.outcome(record), *summary.details(record)]),
            *["<pre>" + "\n".join(map(_text, error)) + "</pre>"] * bool(error),
            *self._over_time(),
            *self._table(),
            "</body></html>\n",
        ]
        return "\n".join(lines)


def page(record: Record) -> str:
    return _Page(record).html()
