"""A store of 100,000 records against one of 100: whole loads, and the store's part alone."""

import random
import statistics
import subprocess
import tempfile
from pathlib import Path

import opkiln
from harness import interleave, report, timed
from support.node import Node

SUITE = Path(opkiln.__file__).parent / "tests" / "cache_tests"
SMALL, LARGE = 100, 100_000
FIRST = 1_000_000  # So that every N has as many digits.
TARGET = 1 / 1.5

# A process maps an op only once, so it loads none twice.
LOADS = """
    import opkiln, time
    start = time.perf_counter()
    for number in {numbers}:
        opkiln.load_op("op.cpp", defines={{"N": number}})
    print((time.perf_counter() - start) / len({numbers}))
"""


def filled_node(folder, records):
    """One op is compiled, and copied under the key and with a digest of its own for each N."""
    node = Node(folder, OPKILN_IDLE_TIMEOUT="600")
    node.write("op.cpp", 'extern "C" long value() { return N; }')
    node.python(LOADS.format(numbers=[FIRST]))
    node.stop()
    node.run(SUITE, "[copies]", COPIES=records)
    node.env["OPKILN_NO_COMPILE"] = "1"
    return node


def whole_loads(folder):
    nodes = {size: filled_node(f"{folder}/{size}", size) for size in (SMALL, LARGE)}

    def loads(size, count):
        numbers = random.sample(range(FIRST, FIRST + size), count)
        return float(nodes[size].python(LOADS.format(numbers=numbers)).stdout)

    def first_load(size):
        nodes[size].stop()
        return loads(size, 1)

    for case, measure in {
        "a load, spread over": lambda size: loads(size, SMALL),
        "a load that starts the daemon, among": first_load,
        "opkiln stats, among": lambda size: timed(nodes[size].stats)(),
    }.items():
        times = interleave({size: lambda s=size, m=measure: m(s) for size in nodes}, rounds=21)
        report(f"{case} {LARGE} records", times[LARGE], f"with {SMALL}", times[SMALL], TARGET)
    for node in nodes.values():
        node.stop()


def lookups_alone():
    """CPU time for an 8 KiB artifact, with no socket in between."""
    output = subprocess.run([SUITE, "[scale]"], capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in output.splitlines() if line.startswith("hit ")]

    def median(*case):
        return statistics.median(float(row[3]) for row in rows if tuple(map(int, row[1:3])) == case)

    for in_use in (SMALL, LARGE):
        case = f"the store's part of a hit among {LARGE} records, {in_use} of them in use"
        report(case, median(LARGE, in_use), f"with {SMALL}", median(SMALL, SMALL), TARGET)


with tempfile.TemporaryDirectory() as scratch:
    whole_loads(scratch)
lookups_alone()
