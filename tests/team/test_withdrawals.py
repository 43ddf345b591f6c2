"""tests/cache/withdrawal_test.cpp has the checks that a running daemon makes in the background."""

import sys

import pytest
from support.jit_jobs import private_folders
from team.ops import load, prewarm

COMPILED_PRODUCT = """
    import torch
    from torch._dynamo.utils import counters
    torch.compile(lambda x: x @ x)(torch.ones(4, 4))
    print(counters["inductor"]["fxgraph_cache_hit"])
"""
INDUCTOR = """
    from opkiln._jit.store import JitRecord
    from opkiln._jit.inductor.withdrawals import drop_inductors_copies
    drop_inductors_copies("inductor")
    record = JitRecord("inductor graph", "torch.compile", "Inductor", ["key"])
    print(record.find() is None and bool(record.keep({"graph.pickle": b"graph"})))
"""


def test_only_a_daemons_first_load_asks_for_withdrawals(scripted, publisher, reader):
    server = scripted()
    builder = publisher(OPKILN_REMOTE=server.url)
    node = reader(OPKILN_REMOTE=server.url, OPKILN_NO_COMPILE=1)
    prewarm(builder)
    load(node)
    node.stop()
    for requests in (2, 0):
        server.seen.clear()
        load(node)
        assert len(server.seen) == requests
    node.stop()
    builder.opkiln("rm", "--remote", "answer.cpp")
    for each in (node, builder):
        load(each, status=1, OPKILN_NO_COMPILE=1)


def test_inductors_own_copies_go_once_with_a_withdrawn_graph(shared, publisher, reader):
    builder, node = publisher(**shared), reader(**shared)
    assert builder.python(INDUCTOR).stdout == "True\n"
    names = ["fxgraph/ab/key/entry", "aotautograd/key/entry", f"aa/c{'a' * 51}.main.so"]
    own = node.write("inductor/aa/users.so", "")

    def copies_left(compiles):
        paths = [node.write(f"inductor/{name}", "") for name in names]
        node.stop()
        assert node.python(INDUCTOR).stdout == f"{compiles}\n"
        return sum(path.exists() for path in paths)

    assert copies_left(compiles=False) == 3
    builder.opkiln("rm", "--remote", "torch.compile")
    assert copies_left(compiles=True) == 0 and own.exists()
    assert copies_left(compiles=False) == 3


@pytest.mark.slow
def test_torch_compile_does_not_take_a_withdrawn_graph_from_its_own_cache(shared, publisher):
    node = publisher(**shared, TORCHINDUCTOR_VEC_ISA_OK=1)
    node.env.update(private_folders(node.folder))
    job = ["run", "--", sys.executable, node.write("job.py", COMPILED_PRODUCT)]
    assert [node.opkiln(*job).stdout for _ in range(2)] == ["0\n", "1\n"]
    node.opkiln("rm", "--remote", "torch.compile")
    assert node.opkiln(*job).stdout == "0\n"
