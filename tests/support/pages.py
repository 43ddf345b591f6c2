"""The samples in the manual, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def samples(page):
    """Each one's language, its text, and the file that the paragraph before it starts with."""
    pattern = r"(?:^`([\w/]+\.\w+)`(?:.+\n)+\n)?^```(\w+)\n((?s:.*?))^```$"
    found = re.findall(pattern, (ROOT / page).read_text("utf-8"), re.MULTILINE)
    return [(language, text, file) for file, language, text in found]


def commands(console):
    """Each command of a console sample, with the lines that its output must contain."""
    steps = [step.splitlines() for step in re.split(r"^\$ ", console, flags=re.MULTILINE)[1:]]
    return [(command, shown) for command, *shown in steps]
