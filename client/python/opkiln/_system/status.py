"""Shows how far long work is: redrawn in place on a terminal, and as plain lines in a log."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, NamedTuple, Sequence

from opkiln._system.messages import printable, say

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_SECONDS_BETWEEN_LINES = 20
_MOST_SECONDS_OF_SILENCE = 50  # Under a minute, even where a busy machine makes a call late.
_MOST_ROWS_IN_A_LINE = 3
_WIDEST = 100


class Row(NamedTuple):
    """Something that is going on. The first of them matter most."""

    name: str
    elapsed: str
    remark: str = ""


def _open_terminal() -> Live | None:
    if not os.isatty(2):
        return None
    try:
        from rich.console import Console
        from rich.live import Live
    except Exception:  # It may be absent, or made for a newer Python than this environment's.
        return None
    console = Console(file=sys.stderr, highlight=False)
    if console.is_dumb_terminal or not console.is_terminal:
        return None
    # With no thread of its own, since the commands fork.
    return Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def _drawing(
    live: Live, headline: str, fraction: float | None, rows: Sequence[Row], notes: Sequence[str]
) -> RenderableType:
    from rich.cells import cell_len
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    width = min(live.console.width, _WIDEST)
    room = max(live.console.height - 5 - 2 * len(notes), 1)
    if len(rows) > room:
        rows, notes = rows[:room], [f"and {len(rows) - room} more", *notes]
    rows = [Row(*map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(Row("", "", ""), *rows)]
    has_remarks = width - 6 - widths[1] - widths[2] >= min(widths[0], 24)
    name_width = max(width - 6 - widths[1] - widths[2] * has_remarks, 4)
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for name, elapsed, remark in rows:
        if cell_len(name) > name_width:  # Generated files differ at the end of their names.
            name = "..." + name[3 - name_width :]
        table.add_row(Text(name), Text(elapsed, "cyan"), Text(remark * has_remarks, "dim"))
    parts: list[RenderableType] = [Text(f"opkiln: {printable(headline)}")]
    if fraction is not None:
        bar = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        bar.add_row(ProgressBar(1, fraction, width=max(width - 4, 4)))
        parts.append(bar)
    return Group(*parts, table, *(Text(f"  {printable(note)}", "dim") for note in notes))


class Status:
    """It draws only within `with`, and may be entered again."""

    def __init__(self, is_plain: bool = False) -> None:
        self._is_plain = is_plain
        self._live: Live | None = None
        self._logged_fraction: float | None = None
        self._logged_at = time.monotonic()

    def __enter__(self) -> Status:
        self._live = None if self._is_plain else _open_terminal()
        if self._live:
            self._live.start()
            self._live.console.show_cursor()  # A command that is killed could not bring it back.
        return self

    def __exit__(self, *_: object) -> None:
        if live := self._live:
            self._live = None
            live.stop()

    def say(self, text: str) -> None:
        """A line that stays."""
        if self._live:
            self._live.console.print(f"opkiln: {text}", markup=False, emoji=False, soft_wrap=True)
        else:
            say(text)

    def show(
        self,
        headline: str,
        fraction: float | None = None,
        rows: Sequence[Row] = (),
        notes: Sequence[str] = (),
    ) -> None:
        """Call it often. `fraction` is how much is done, if that is known."""
        if self._live:
            self._live.update(_drawing(self._live, headline, fraction, rows, notes), refresh=True)
            return
        has_moved = fraction != self._logged_fraction
        pause = _SECONDS_BETWEEN_LINES if has_moved else _MOST_SECONDS_OF_SILENCE
        if time.monotonic() - self._logged_at < pause:
            return
        self._logged_fraction, self._logged_at = fraction, time.monotonic()
        named = [
            f"{row.name} ({', '.join(filter(None, row[1:]))})"
            for row in rows[:_MOST_ROWS_IN_A_LINE]
        ]
        named += [f"{len(rows) - len(named)} more"] if len(rows) > len(named) else []
        running = [f"running {', '.join(named)}"] if named else []
        say(printable("; ".join([headline, *running, *notes])))
