"""A wheel is a record like any other, at any size."""

import hashlib
import os
import random
import shutil
from pathlib import Path

import pytest
from support.node import COMMAND, wait_until
from team.ops import counts, daemon_peak
from team.wheels import DETAILS, KEY, call, fetch, find, keep

LARGE = random.Random(0).randbytes(3 << 20)  # It gets a file of its own in the local store.


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def artifact_files(node):
    return sorted(path.name for path in node.store.glob("artifacts/*"))


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_a_teammate_lists_and_fetches_a_wheel(scripted, publisher, reader, content):
    server = scripted()
    builder, node = publisher(OPKILN_REMOTE=server.url), reader(OPKILN_REMOTE=server.url)
    keep(builder, content)
    assert counts(builder, "compiles", "uploads") == (0, 1)
    listed = {"digest": sha256(content), "size": len(content), "compile_ms": 7000}
    listed.update(key=KEY, details=DETAILS)
    assert find(builder) == [{**listed, "is_local": True}]

    server.seen.clear()
    assert find(node, everywhere=False) == []
    assert find(node) == [{**listed, "is_local": False}]
    assert find(node, OPKILN_TRUSTED_KEYS=None) == find(node, {**KEY, "torch": "none"}) == []
    assert not any("/blobs/" in request.path for request in server.seen)
    assert fetch(node, "0" * 64) is None
    assert fetch(node, sha256(content)) == sha256(content)

    server.seen.clear()
    assert fetch(node, sha256(content)) == sha256(content) and server.seen == []
    assert counts(node, "remote_hits", "local_hits", "saved_ms") == (1, 1, 14000)
    assert node.report("verify")["sound"] == 1


def test_a_fetched_file_goes_with_its_process(node):
    keep(node)
    path = call(node, f"fetch_wheel({KEY}, '{sha256(b'wheel')}')")
    wait_until(lambda: not os.path.exists(os.path.dirname(path)))


def test_wheels_for_other_needs_stay_and_one_for_the_same_replaces(node):
    others = [{"variables": {"N": str(n)}} for n in range(10)]
    others += [{"gpus": ["sm_75"]}, {"cpu_features": ["avx2"]}, {}]
    (node.folder / "old.whl").write_bytes(b"old")
    all_details = [{**DETAILS, **changes} for changes in others]
    call(node, f"[keep_wheel({KEY}, each, 'old.whl', True, 1) for each in {all_details}]")
    keep(node, b"new", glibc=2017, gpus=DETAILS["gpus"][::-1])
    assert [each["digest"] for each in find(node)] == [sha256(b"new")] + [sha256(b"old")] * 12


def test_a_private_wheel_leaves_only_when_it_is_named_or_published(shared, publisher, reader):
    builder, node = publisher(**shared), reader(**shared)
    keep(builder, publish=False)
    fetch(builder, sha256(b"wheel"))
    assert find(node) == []
    assert "only if it is named" in builder.opkiln("export", "all.bundle", status=1).stderr
    builder.opkiln("export", "named.bundle", "Flash_Attn")
    offline = reader()
    offline.opkiln("import", builder.folder / "named.bundle")
    assert fetch(offline, sha256(b"wheel")) == sha256(b"wheel")
    keep(builder, publish=True)
    assert len(find(node)) == len(find(builder)) == 1


def test_a_wheel_from_before_the_key_is_offered_when_it_is_used(shared, publisher, reader):
    builder = publisher(**shared)
    key = builder.env.pop("OPKILN_SIGNING_KEY")
    keep(builder)
    assert find(reader(**shared)) == []
    fetch(builder, sha256(b"wheel"), OPKILN_SIGNING_KEY=key)
    assert len(find(reader(**shared))) == 1


def test_a_packages_wheels_are_found_on_a_server_that_cannot_list(scripted, publisher, reader):
    remote = {"OPKILN_REMOTE": scripted().url}
    builder, node = publisher(**remote), reader(**remote)
    for torch in ("2.14", "2.15"):
        keep(builder, key={**KEY, "torch": torch})
    keep(builder, key={**KEY, "source": "another"}, name="apex")
    keep(node)
    found = call(node, "wheels_named('flash-attn')")
    assert [each["is_local"] for each in found] == [True, False, False]
    assert {each["key"]["torch"] for each in found} == {KEY["torch"], "2.14", "2.15"}
    operator = publisher(**remote)
    assert "Withdrew 2" in operator.opkiln("rm", "--remote", "flash_attn").stdout
    assert [row["kind"] for row in operator.report("ls", "--remote")] == ["withdrawal"] * 2


def test_listings_say_what_a_wheel_is_for_and_rm_takes_it_away(shared, publisher, reader):
    builder, node = publisher(**shared), reader(**shared)
    keep(builder, LARGE)
    summary = f"2.8.3 for torch {KEY['torch']}, {KEY['python']}, sm_80 compute_90"
    for where in ([], ["--remote"]):
        assert summary in builder.opkiln("ls", *where).stdout
        (row,) = builder.report("ls", *where)
        assert (row["wheel"]["torch"], row["wheel"]["gpus"]) == (KEY["torch"], DETAILS["gpus"])
    fetch(node, sha256(LARGE))
    assert artifact_files(node) == [sha256(LARGE)]
    node.opkiln("rm", "flash_attn")
    assert artifact_files(node) == []
    fetch(node, sha256(LARGE))
    builder.opkiln("rm", "--remote", "flash-attn")
    assert find(node) == find(builder, everywhere=False) == []
    assert fetch(node, sha256(LARGE)) is None


def test_files_of_wheels_count_against_the_limit(make_node):
    node = make_node(OPKILN_MAX_SIZE="7M")
    contents = [LARGE + bytes([n]) for n in range(3)]
    for n, content in enumerate(contents):
        keep(node, content, gpus=[f"sm_8{n}"])
    assert artifact_files(node) == sorted(map(sha256, contents[1:]))
    assert 6 << 20 < node.stats()["size"] < 7 << 20


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 1 << 20)])
def test_a_damaged_wheel_is_a_miss_or_comes_from_the_team(shared, publisher, harm):
    node = publisher(**shared)
    keep(node, LARGE)
    harm(node.store / "artifacts" / sha256(LARGE))
    assert fetch(node, sha256(LARGE)) == sha256(LARGE)
    harm(node.store / "artifacts" / sha256(LARGE))
    assert fetch(node, sha256(LARGE), OPKILN_REMOTE=None) is None
    assert find(node, everywhere=False) == []


def test_a_store_without_room_still_fetches_and_only_warns(shared, publisher, reader):
    keep(publisher(**shared), LARGE)
    node = reader(**shared, OPKILN_MAX_SIZE="1M")
    assert fetch(node, sha256(LARGE)) == sha256(LARGE)
    (node.folder / "built.whl").write_bytes(LARGE)
    code = f"from opkiln._native import *; keep_wheel({KEY}, {DETAILS}, 'built.whl', True, 1)"
    assert "OPKILN_MAX_SIZE" in node.python(code).stderr
    assert "cannot read" in node.python(code.replace("built", "absent"), status=1).stderr


def test_a_failed_upload_is_an_error(scripted, publisher):
    node = publisher(OPKILN_REMOTE=scripted(lambda asked: asked.command == "PUT" and (413, {})).url)
    node.write("built.whl", "wheel")
    both = f"(keep_wheel({KEY}, {DETAILS}, 'built.whl', True, 1), await_uploads())"
    assert "opkiln.Error: cannot upload flash-attn 2.8.3" in call(node, both, status=1)


@pytest.mark.parametrize("mebibytes", [96, pytest.param(4200, marks=pytest.mark.slow)])
def test_a_large_wheel_passes_in_bounded_memory(shared, publisher, reader, mebibytes):
    builder, node, offline = publisher(**shared), reader(**shared), reader()
    noise, digest = random.Random(1), hashlib.sha256()
    with open(builder.folder / "large.whl", "wb") as file:
        for _ in range(mebibytes):
            piece = noise.randbytes(512 << 10) + bytes(512 << 10)
            file.write(piece)
            digest.update(piece)
    call(builder, f"(keep_wheel({KEY}, {DETAILS}, 'large.whl', True, 1), await_uploads())")
    os.unlink(builder.folder / "large.whl")
    little_memory = ["prlimit", f"--data={40 << 20}", COMMAND]
    builder.run(*little_memory, "export", "large.bundle")
    offline.run(*little_memory, "import", builder.folder / "large.bundle")
    fetched = f"fetch_wheel({KEY}, '{digest.hexdigest()}')"
    for each in (node, offline):
        assert call(each, f"__import__('os').path.getsize({fetched})") == mebibytes << 20
    assert max(map(daemon_peak, (builder, node, offline))) < 48 << 20


@pytest.mark.parametrize("source", ["store", "shared", "wheels.bundle"])
def test_what_record_version_3_stored_still_opens(node, source):
    shutil.copytree(
        Path(__file__).with_name("fixtures") / "v3",
        node.folder,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("store" * (source != "store")),
    )
    node.run("chmod", "-R", "go-rwx", ".")
    node.env["OPKILN_TRUSTED_KEYS"] = "team.pub"
    if source == "shared":
        node.env["OPKILN_REMOTE"] = (node.folder / source).as_uri()
    elif source != "store":
        node.opkiln("import", source)
    (wheel,) = call(node, "wheels_named('flash-attn')")
    assert (wheel["key"], wheel["details"]) == (KEY, DETAILS) and find(node) == [wheel]
    assert fetch(node, wheel["digest"]) == wheel["digest"]
