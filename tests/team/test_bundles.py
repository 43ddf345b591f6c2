import platform
import shutil
from pathlib import Path

import pytest
from team.ops import counts, load, prewarm


def test_keygen_makes_a_private_key_that_openssl_reads(node):
    node.opkiln("keygen", "team")
    secret = node.folder / "team.key"
    assert secret.stat().st_mode & 0o777 == 0o600
    derived = node.run("openssl", "pkey", "-in", secret, "-pubout").stdout
    assert derived == (node.folder / "team.pub").read_text()
    before = secret.read_text()
    assert "never overwritten" in node.opkiln("keygen", "team", status=1).stderr
    assert secret.read_text() == before


def test_a_key_that_openssl_made_signs_and_another_kind_is_refused(node):
    prewarm(node)
    for algorithm in ("ed25519", "ed448"):
        node.run("openssl", "genpkey", "-algorithm", algorithm, "-out", f"{algorithm}.key")
    node.run("openssl", "pkey", "-in", "ed25519.key", "-pubout", "-out", "ed25519.pub")
    node.opkiln("export", "ops.bundle", OPKILN_SIGNING_KEY="ed25519.key")
    node.opkiln("import", "ops.bundle", OPKILN_TRUSTED_KEYS="ed25519.pub")
    refused = node.opkiln("export", "ops.bundle", status=1, OPKILN_SIGNING_KEY="ed448.key")
    assert "not an Ed25519 private key" in refused.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixture holds x86-64 code")
def test_a_real_op_that_version_1_exported_still_loads(node):
    """Pins what the daemon puts in a record: its key, its signatures and its headers."""
    shutil.copytree(Path(__file__).parents[1] / "cache/fixtures/v1/op", node.folder / "op")
    node.env.update(OPKILN_TRUSTED_KEYS="op/op.pub", OPKILN_NO_COMPILE="1")
    node.opkiln("import", "op/op.bundle")
    code = "import opkiln; op = opkiln.load_op('op/op.cpp'); print(op.scaled(2), op.scaled(2, 5))"
    assert node.python(code).stdout == "7.0 11.0\n"
    node.write("op/offset.h", "constexpr int k_offset = 2;")
    assert "header offset.h changed" in node.python(code, status=1).stderr


def test_a_bundle_serves_a_node_that_may_not_compile(publisher, reader, keys, tmp_path):
    bundle = tmp_path / "ops.bundle"
    source = publisher()
    assert "nothing to export" in source.opkiln("export", bundle, status=1).stderr
    prewarm(source)
    source.opkiln("export", bundle)

    node = reader(OPKILN_NO_COMPILE=1)
    untrusted = node.opkiln("import", bundle, status=1, OPKILN_TRUSTED_KEYS=keys / "other.pub")
    assert "Nothing was imported" in untrusted.stderr
    assert "No such file" in node.opkiln("import", "absent", status=1).stderr
    load(node, status=1)
    node.opkiln("import", bundle)
    load(node)
    assert counts(node, "compiles", "local_hits") == (0, 1)
    load(node, status=1, OPKILN_TRUSTED_KEYS=None)


def test_a_base_store_serves_hits_and_is_not_written(make_node):
    image = make_node()
    prewarm(image)
    image.stop()
    before = {path: path.read_bytes() for path in image.store.glob("store.db*")}
    container = make_node(OPKILN_BASE_CACHE=image.store, OPKILN_NO_COMPILE=1)
    load(container)
    assert counts(container, "local_hits", "records") == (1, 0)
    assert {path: path.read_bytes() for path in image.store.glob("store.db*")} == before


def test_export_takes_names_or_a_list_and_says_what_went_in(publisher, reader):
    source = publisher()
    for name in ("public", "private"):
        source.opkiln("prewarm", source.write(f"{name}.cpp", f'extern "C" void {name}_op() {{}}'))
    source.write("ops.toml", 'version = 1\n[[op]]\nname = "./public.cpp"')
    for choice, ops in [
        ([], ["private.cpp", "public.cpp"]),
        (["public.cpp"], ["public.cpp"]),
        (["--file", "ops.toml"], ["public.cpp"]),
    ]:
        said = source.opkiln("export", "ops.bundle", *choice).stdout.splitlines()
        assert [line.split() for line in said[1:]] == [["1", op] for op in ops]
        node = reader()
        node.opkiln("import", source.folder / "ops.bundle")
        assert sorted(row["op"] for row in node.report("ls")) == ops
    assert "'pubic.cpp'" in source.opkiln("export", "no.bundle", "pubic.cpp", status=1).stderr
    source.opkiln("rm", "public.cpp")
    assert "is missing" in source.opkiln("export", "no.bundle", "--file=ops.toml", status=1).stderr
    assert not (source.folder / "no.bundle").exists()


def test_a_bad_key_among_several_is_reported_and_the_others_count(publisher, node, keys):
    source = publisher()
    prewarm(source)
    source.opkiln("export", node.folder / "ops.bundle")
    team, other = ((keys / f"{name}.pub").read_text() for name in ("team", "other"))
    node.write("joined.pub", other.rstrip() + team)
    assert node.opkiln("import", "ops.bundle", OPKILN_TRUSTED_KEYS="joined.pub").stderr == ""
    damaged = node.write("damaged.pub", other.replace("MC", "??", 1) + team)
    warning = node.opkiln("import", "ops.bundle", OPKILN_TRUSTED_KEYS=damaged).stderr
    assert f"key 1 in {damaged} is damaged" in warning
