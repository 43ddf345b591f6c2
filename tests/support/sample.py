"""A pytest plug-in that keeps a few cases of each test, and deals them out among processes."""

from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, required=True, help="cases to keep of each test")
    parser.addoption("--shard", required=True, help="I/N: run every Nth of those, from the Ith")


def spread(cases, count):
    steps = max(count - 1, 1)
    return [cases[i] for i in sorted({(len(cases) - 1) * n // steps for n in range(count)})]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    by_test = defaultdict(list)
    for item in items:
        by_test[item.path, item.originalname].append(item)
    kept = [item for cases in by_test.values() for item in spread(cases, config.option.cases)]
    index, count = map(int, config.option.shard.split("/"))
    items[:] = kept[index::count]
