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
