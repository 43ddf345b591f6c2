"""Cuts a matrix of cases to a few in which every two values of different axes still meet."""

import itertools

import pytest


def pairwise(*axes):
    """Tuples with one value of each axis. The choice is greedy, and the same on every run."""
    axes = [list(axis) for axis in axes]
    rows = itertools.product(*(range(len(axis)) for axis in axes))
    pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        best = max(pairs, key=lambda row: len(pairs[row] & missing))
        missing -= pairs[best]
        chosen.append(tuple(axis[place] for axis, place in zip(axes, best)))
    return chosen


def parametrize_pairwise(**axes):
    return pytest.mark.parametrize(tuple(axes), pairwise(*axes.values()), ids=str)
