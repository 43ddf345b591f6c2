"""torch.compile on the CPU under `opkiln run`."""

import sys

from support.jit_jobs import run

CONFIGURED = """
    import os, subprocess, sys
    import torch._inductor.config as config
    from torch._inductor import codecache, remote_cache, utils

    remote_cache.RedisRemoteCache.backend_override_cls = object
    for value in (None, True, False):
        config.fx_graph_remote_cache = value
        kind = type(codecache.FxGraphCache.get_remote_cache()).__name__
        print(utils.should_use_remote_fx_graph_cache() and kind)

    config.fx_graph_remote_cache = None
    config.aten_distributed_optimizations.spmd_check = True
    os.environ["WORLD_SIZE"] = "2"
    for config.reorder_for_compute_comm_overlap in (False, True, True):
        print(utils.should_use_remote_fx_graph_cache())

    worker = "import triton; print(hasattr(triton.compile, '__wrapped__'))"
    sys.stdout.flush()
    subprocess.run([sys.executable, "-c", worker], env=utils.python_subprocess_env(), check=True)
"""


def test_a_second_node_compiles_neither_graphs_nor_cpp(publisher, reader, shared):
    first, second = publisher(**shared, OPKILN_NO_COMPILE=1), reader(**shared)
    assert run(first, "model.py")["graph_hits"] == 0
    kinds = {row["kind"] for row in first.report("ls")}
    assert kinds == {"inductor graph", "inductor autograd", "inductor C++"}
    report = run(second, "model.py")
    assert (report["graph_hits"], second.stats()["compiles"]) == (2, 0), report["errors"]
    assert report["autograd_hits"] == 1
    assert not list(second.folder.rglob("*.gch"))


def test_edits_that_torchs_keys_miss_are_not_served_stale(node):
    report = run(node, "custom_code.py", TORCHINDUCTOR_VEC_ISA_OK=1)
    assert report["gradients"] == [9, 3]
    assert report["fakes"] == [False, True, False]
    assert report["plain"] == [False, True]
    assert report["subclass"] == report["lowered"] == [False, False]


def test_the_users_options_win_and_workers_have_the_hooks(node):
    job = node.opkiln("run", "--", sys.executable, node.write("job.py", CONFIGURED))
    own_cache, talking, worker = "_RemoteCache RemoteFxGraphCache False", "True False False", "True"
    assert job.stdout.split() == f"{own_cache} {talking} {worker}".split()
    assert job.stderr.count("spmd_check makes ranks talk") == 1
