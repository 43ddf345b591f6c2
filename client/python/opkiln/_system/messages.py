"""What the commands tell their user."""

import functools
import sys


class UserError(Exception):
    """Its text names the cause and the remedy."""


def say(text: str) -> None:
    print(f"opkiln: {text}", file=sys.stderr, flush=True)


say_once = functools.lru_cache(maxsize=None)(say)
