"""Many different ops at once compile no more at a time than a container's limits allow."""

import itertools

import pytest
from support.compilers import WatchedCompiler
from support.container import as_root

LOAD_ALL = """
    import opkiln
    from concurrent.futures import ThreadPoolExecutor

    def load(number):
        return opkiln.load_op("./op", defines={{"N": number}}).value()

    with ThreadPoolExecutor({0}) as pool:
        assert list(pool.map(load, range({0}))) == list(range({0}))
"""


@as_root
@pytest.mark.parametrize(
    ("limit", "value", "jobs", "ops", "most"),
    [("memory.max", str(700 << 20), 32, 32, 2), ("cpu.max", "50000 100000", None, 4, 1)],
)
def test_compiles_keep_to_the_cgroups_limits(make_container, limit, value, jobs, ops, most):
    box = make_container(MAX_JOBS=jobs)
    box.inside("/sys/fs/cgroup").mkdir(parents=True)
    box.inside(f"/sys/fs/cgroup/{limit}").write_text(value)
    watched = WatchedCompiler(box)
    watched.does("before", 'echo 1 >> "$here/changes"; sleep 0.1')
    watched.does("after", 'echo -1 >> "$here/changes"')
    box.write("op/op.toml", 'sources = ["op.cpp"]\ncompiler = "system"')
    box.write("op/op.cpp", 'extern "C" int value() { return N; }')
    box.python(LOAD_ALL.format(ops))
    changes = map(int, (box.folder / "watched/changes").read_text().split())
    assert max(itertools.accumulate(changes)) == most
