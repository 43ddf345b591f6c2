"""The store's part of a hit, for an 8 KiB artifact, with no socket in between."""

import statistics
import subprocess
from pathlib import Path

import opkiln
from harness import report


def main():
    suite = Path(opkiln.__file__).parent / "tests" / "cache_tests"
    output = subprocess.run([suite, "[scale]"], capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in output.splitlines() if line.startswith("hit ")]

    def median(*case):
        return statistics.median(float(row[3]) for row in rows if tuple(row[1:3]) == case)

    for in_use in ("100", "100000"):
        case = f"a hit among 100000 records, {in_use} of them in use"
        report(case, median("100000", in_use), "among 100", median("100", "100"), target=1 / 1.5)


main()
