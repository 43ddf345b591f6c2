"""The real Triton under `opkiln run`, compiling for a GPU that is only named."""

import os
import shutil
from pathlib import Path

import pytest
import triton
from support.jit_jobs import finish, run, start, together


def test_ranks_compile_each_kernel_once_and_the_commands_cover_them(node, make_node, keys):
    ranks = together([start(node, "kernels.py", 3, "--together") for _ in range(3)])
    assert sum(rank["compiles"] for rank in ranks) == node.stats()["compiles"] == 3
    assert len({rank["cubin"] for rank in ranks}) == 1
    assert Path(ranks[0]["folder"]).parent == node.store / "files"
    assert not (node.folder / ".triton").exists()
    rows = [(row["op"], row["kind"], row["target"]) for row in node.report("ls")]
    assert rows == [("softmax", "triton", "sm_90")] * 3

    node.opkiln("export", "kernels.bundle", OPKILN_SIGNING_KEY=keys / "team.key")
    other = make_node(OPKILN_TRUSTED_KEYS=keys / "team.pub")
    other.opkiln("import", node.folder / "kernels.bundle")
    assert run(other, "kernels.py", 3)["compiles"] == 0

    node.opkiln("rm", "softmax")
    assert run(node, "kernels.py", 1, OPKILN_NO_COMPILE=1)["compiles"] == 1
    node.opkiln("gc", OPKILN_MAX_SIZE="1K")
    assert not node.report("ls") and not list((node.store / "files").iterdir())


def test_a_warm_up_job_serves_those_who_trust_it(publisher, reader, make_node, shared):
    warm = publisher()
    run(warm, "kernels.py", 1)
    first = run(warm, "kernels.py", 2, **shared)
    second = run(reader(**shared), "kernels.py", 2)
    assert (first["compiles"], second["compiles"], second["cubin"]) == (1, 0, first["cubin"])
    assert run(make_node(**shared), "kernels.py", 1)["compiles"] == 1


@pytest.mark.parametrize("place", ["the store", "the user's folder"])
def test_a_damaged_folder_is_filled_again(node, place):
    variables = {"TRITON_CACHE_DIR": node.folder / "mine"} if place != "the store" else {}
    first = run(node, "kernels.py", 4, **variables)
    lost, cut, emptied, flipped = (
        cubin.parent for cubin in Path(first["folder"]).parent.glob("*/softmax.cubin")
    )
    whole = {path: path.read_bytes() for path in lost.parent.glob("*/softmax.*")}
    (lost / "softmax.cubin").unlink()
    os.truncate(cut / "softmax.cubin", 100)
    for file in (*emptied.glob("softmax.*"), emptied / "__opkiln__"):
        file.write_bytes(b"")
    (flipped / "softmax.cubin").write_bytes(whole[flipped / "softmax.cubin"][::-1])
    assert run(node, "kernels.py", 4, **variables)["compiles"] == 0
    assert whole == {path: path.read_bytes() for path in whole}


@pytest.mark.parametrize("fate", ["dies", "hangs", "leaves a child"])
def test_a_rank_waits_only_while_the_compiling_one_may_finish(node, fate):
    leader = start(node, "kernels.py", 1, "--pause", *["--fork"] * (fate == "leaves a child"))
    assert leader.stdout.readline() == "compiling\n"
    limit = {"OPKILN_COMPILE_TIMEOUT": 1} if fate == "hangs" else {}
    follower = start(node, "kernels.py", 1, **limit)
    if fate == "dies":
        assert any("waiting for another process's build" in line for line in follower.stderr)
        leader.kill()
    report = finish(follower)
    assert report["compiles"] == 1
    assert ("so this one does it too" in report["errors"]) == (fate == "hangs")
    printed, _ = leader.communicate("\n")
    assert fate == "dies" or report["cubin"] in printed
    assert len(node.report("ls")) == 1


def test_a_failed_compile_holds_up_nobody(node):
    ranks = together([start(node, "kernels.py", 1, "--fail") for _ in range(2)])
    assert sum(rank["compiles"] for rank in ranks) == 5


def test_the_users_settings_win(node):
    own = run(node, "kernels.py", 1, TRITON_CACHE_MANAGER="triton.runtime.cache:FileCacheManager")
    assert Path(own["folder"]).is_relative_to(node.folder / ".triton")
    assert run(node, "kernels.py", 1, TRITON_KERNEL_OVERRIDE=1)["compiles"] == 0
    assert not node.report("ls")
    moved = run(node, "kernels.py", 1, TRITON_CACHE_DIR=node.folder / "mine")
    assert Path(moved["folder"]).parent == node.folder / "mine"


def test_a_job_outlives_a_store_that_cannot_be_used(node):
    report = run(node, "kernels.py", 2, wrapper=["env", "OPKILN_MAX_SIZE=lots"])
    assert report["compiles"] == 2
    assert report["errors"].count("UserWarning: this job's JITs do without") == 1


def test_another_major_version_is_left_alone_with_one_warning(node):
    real, copy = Path(triton.__file__), node.folder / "site/triton"
    shutil.copytree(real.parent, copy, copy_function=os.symlink)
    (copy / real.name).unlink()
    (copy / real.name).write_text(real.read_text().replace(triton.__version__, "4.0.0"))
    report = run(node, "kernels.py", 1, PYTHONPATH=copy.parent)
    assert report["errors"].count("opkiln does not recognise this version of triton") == 1
    assert report["compiles"] == 1 and not node.report("ls")


@pytest.mark.parametrize("tuner", ["--triton", "--inductor"])
def test_ranks_take_one_winner_for_each_gpu_model(node, tuner):
    wishes = [("H100", 32), ("H100", 64), ("H200", 128)]
    first, second, other = together([start(node, "tuning.py", *wish, tuner) for wish in wishes])
    assert first["winner"] == second["winner"] in (32, 64)
    assert sorted([first["measured"], second["measured"]]) == [0, 3]
    assert other["winner"] == 128
    assert first["is_reset"] and second["is_reset"]
    assert sorted(row["target"] for row in node.report("ls")) == ["H100", "H200"]


def test_a_winner_is_not_taken_where_it_may_not_fit_or_ranks_may_talk(node):
    def winner(favourite, *options, **variables):
        job = start(node, "tuning.py", "H100", favourite, *options, **variables)
        return together([job])[0]["winner"]

    assert [winner(128), winner(32), winner(32, DEPTH=256)] == [128, 128, 32]
    assert winner(64, "--distributed", GLOO_SOCKET_IFNAME="lo") == 64


def test_ranks_share_only_the_tuning_that_cannot_involve_their_peers(node):
    report = run(node, "tuning_with_peers.py", WORLD_SIZE=2)
    talking = [
        "spins",
        "calls_one_that_spins",
        "signals",
        "hooked",
        "launched_by_user",
        "given_one",
    ]
    assert report["measured_again"] == talking
    assert [row["op"] for row in node.report("ls")] == ["plain"]


def test_a_bundle_of_version_1_serves(node):
    """Its files are made up, so that it outlasts this release of Triton."""
    fixtures = Path(__file__).parent / "fixtures/v1"
    node.env["OPKILN_TRUSTED_KEYS"] = str(fixtures / "kernel.pub")
    node.opkiln("import", fixtures / "kernel.bundle")
    code = """
        from opkiln._jit.store import JitRecord
        print(JitRecord("triton", "fill", "Triton 3.9.0", ["KEY"]).find())
    """
    assert node.python(code).stdout == f"{ {'fill.cubin': bytes([0, 255]), 'fill.json': b'{}'} }\n"
