"""The samples in the manual, for tests to run. docs/contributing/testing.md has the rules."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
# The manual, and the programs that earlier releases' manuals showed.
PAGES = [*MANUAL, *sorted(ROOT.glob("tests/manual/fixtures/*.md"))]
RUNNABLE = ("python", "sh", "console")

_FILE = r"(?<=\n\n)`([\w/~.-]+\.(?:py|cpp|cu|h|toml|txt))`(?:.+\n)+\n"
_BLOCK = r"^```(\w*) ?(\w*)\n((?s:.*?))^```$"


class Sample(NamedTuple):
    file: str  # The name that the paragraph before it starts with, if any.
    language: str
    test: str  # The name after its language, if any.
    text: str


def samples(page):
    text = (ROOT / page).read_text("utf-8")
    return [Sample(*found) for found in re.findall(f"(?:{_FILE})?{_BLOCK}", text, re.MULTILINE)]


@pytest.fixture
def marked_samples(request):
    """The samples that are marked with this test's name, and the files that their pages list."""
    name, found = request.node.originalname, []
    for page in map(samples, PAGES):
        if any(sample.test == name for sample in page):
            found += [sample for sample in page if sample.test == name or sample.file]
    assert found, f"no sample is marked {name}"
    return found


def unnamed(samples):
    """The texts of those that are not files."""
    return [sample.text for sample in samples if not sample.file]


def commands(sample):
    """Each command of a shell sample, with the lines that its output must contain."""
    text = sample.text.replace("\\\n", "")
    if sample.language == "sh":
        return [(line, []) for line in text.splitlines() if line]
    assert text.startswith("$ "), text
    steps = [step.splitlines() for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    return [(command, shown) for command, *shown in steps]


def follow(node, samples, prefix=(), **options):
    """Writes the files and runs the rest, in order. Each command starts with `prefix`."""
    exports = ""
    for sample in samples:
        if sample.file:
            node.write(sample.file.removeprefix("~/"), sample.text)
        elif sample.language == "python":
            node.python(sample.text, **options)
        else:
            assert sample.language in RUNNABLE, sample
            for command, shown in commands(sample):
                status = int(command.endswith("# exits with 1"))
                script = f"{exports}exec 2>&1\n{command}"
                done = node.run(*prefix, "bash", "-ec", script, status=None, **options)
                is_as_shown = all(line in done.stdout for line in shown)
                assert done.returncode == status and is_as_shown, f"{command}\n{done.stdout}"
                exports += f"{command}\n" * command.startswith("export ")
