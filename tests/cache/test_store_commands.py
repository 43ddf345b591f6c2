import contextlib
import re
import shutil
import sqlite3

from team.ops import counts, load


def test_an_empty_store_reports_nothing(node):
    assert node.report("ls") == []
    assert counts(node, "compiles", "local_hits", "remote_hits", "hit_rate") == (0, 0, 0, 0)
    assert node.report("verify")["sound"] == 0
    assert node.report("gc")["evicted"] == 0
    node.opkiln("stats", "--json", "--prometheus", status=2)


def test_ls_and_stats_outlive_the_daemon(node):
    load(node)
    load(node)
    node.stop()
    (record,) = node.report("ls")
    assert record["op"].startswith("answer") and record["signer"] is None
    assert record["target"] in node.opkiln("ls").stdout
    assert counts(node, "compiles", "local_hits", "hit_rate") == (1, 1, 0.5)
    assert counts(node, "saved_ms") == (record["compile_ms"],) != (0,)
    assert re.search(r"Hit rate +50.0%", node.opkiln("stats").stdout)

    lines = node.opkiln("stats", "--prometheus").stdout.splitlines()
    assert "opkiln_compiles_total 1" in lines
    for described, typed, sample in zip(lines[::3], lines[1::3], lines[2::3]):
        name = re.fullmatch(r"(opkiln_[a-z_]+) [0-9.]+", sample)[1]
        assert described.startswith(f"# HELP {name} ")
        assert typed == f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"


def truncate_artifacts(node):
    with contextlib.closing(sqlite3.connect(node.store / "store.db")) as database, database:
        database.execute("UPDATE artifacts SET data = substr(data, 1, 99)")


def test_a_damaged_artifact_is_found_by_verify_and_by_a_load(node):
    load(node)
    assert node.report("verify") == {"sound": 1, "damaged": 0, "faults": []}
    truncate_artifacts(node)
    assert node.report("verify", status=1)["damaged"] == 1
    node.opkiln("verify")
    load(node)
    truncate_artifacts(node)
    shutil.rmtree(node.store / "files")
    load(node)
    assert counts(node, "compiles", "damaged") == (3, 2)


def test_a_ruined_or_deleted_store_does_not_fail_a_load(node):
    load(node)
    node.stop()
    (node.store / "store.db").write_bytes(bytes(range(256)) * 200)
    load(node)
    assert counts(node, "compiles", "damaged") == (1, 1)
    assert (node.store / "store.db.damaged").exists()
    node.opkiln("gc")
    assert not (node.store / "store.db.damaged").exists()
    shutil.rmtree(node.store)
    load(node)
    assert counts(node, "compiles", "records") == (1, 1)


def test_eviction_does_not_harm_a_loaded_op(node):
    process = node.start_python("""
        import opkiln
        op = opkiln.load_op("a.cpp", source='extern "C" int answer() { return 42; }')
        print("loaded", flush=True)
        input()
        print(op.answer())
    """)
    assert process.stdout.readline() == "loaded\n"
    assert node.report("gc", OPKILN_MAX_SIZE="1K")["evicted"] == 1
    assert process.communicate("\n")[0] == "42\n"
