"""What the commands tell their user."""

import functools
import sys


class UserError(Exception):
    """Its text names the cause and the remedy."""


def say(text: str) -> None:
    print(f"opkiln: {text}", file=sys.stderr, flush=True)


say_once = functools.lru_cache(maxsize=None)(say)


def printable(text: str) -> str:
    """For a name that a package chose, and that must not move the cursor or break the line."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    return f"{count / 1e6:.0f} MB" if count < 999.5e6 else f"{count / 1e9:.1f} GB"
