"""Shared machines drift, so every figure is a ratio of medians from interleaved rounds."""

import statistics
import time


def timed(action, repeat=1, clock=time.perf_counter):
    """Turns an action into a contender."""

    def measure():
        start = clock()
        for _ in range(repeat):
            action()
        return (clock() - start) / repeat

    return measure


def interleave(contenders, rounds, warmup=1):
    """Median seconds for each name. A contender runs once and returns the seconds it took."""
    samples = {name: [] for name in contenders}
    for index in range(warmup + rounds):
        for name in list(contenders)[:: 1 if index % 2 else -1]:
            samples[name].append(contenders[name]())
    return {name: statistics.median(values[warmup:]) for name, values in samples.items()}


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def report(case, ours, peer, theirs, target=None):
    """One line: how many times faster than `peer` we are, against the ratio aimed at."""
    ratio = theirs / ours
    verdict = f" (target {target:.3g}x: {'met' if ratio >= target else 'MISSED'})" if target else ""
    print(f"{case}: {duration(ours)}, {peer} {duration(theirs)}: {ratio:.3g}x{verdict}", flush=True)
