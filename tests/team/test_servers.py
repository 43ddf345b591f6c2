"""Loads through a shared folder, nginx and SeaweedFS's S3."""

import platform
import time
from pathlib import Path

import opkiln
import pytest
from support.node import Node, wait_until
from team.ops import counts, load, prewarm, wait_for_uploads
from team.servers import PASSWORD, S3_SECRET, TOKEN, SeaweedS3


@pytest.fixture(scope="module", autouse=True)
def starting_s3(tmp_path_factory):
    """Starts early, so that the other servers' tests fill the wait."""
    server = SeaweedS3(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture(scope="module")
def s3(starting_s3, keys, tmp_path_factory):
    starting_s3.wait_until_writable()
    # The gateway can stall for a while after the filer has taken its first file.
    settings = starting_s3.settings("ready")
    node = Node(tmp_path_factory.mktemp("ready"), OPKILN_SIGNING_KEY=keys / "team.key", **settings)
    wait_until(lambda: prewarm(node, status=None).returncode == 0, 120)
    return starting_s3


def settings_for(request, kind):
    if kind == "folder":
        return request.getfixturevalue("shared")
    if kind == "basic":
        port = request.getfixturevalue("nginx").plain_port
        return {"OPKILN_REMOTE": f"http://me:{PASSWORD}@127.0.0.1:{port}/basic"}
    return request.getfixturevalue(kind).settings(request.function.__name__)


def assert_no_secret(node, *outputs):
    node.stop()
    stored = [path.read_bytes() for path in node.store.rglob("*") if path.is_file()]
    for text in [*stored, *(output.encode() for output in outputs)]:
        assert not any(secret.encode() in text for secret in (TOKEN, PASSWORD, S3_SECRET))


def test_a_cold_hit_takes_two_requests_and_a_warm_one_none(nginx, publisher, reader):
    settings = nginx.settings("ops")
    levels = "x86-64,x86-64-v2,x86-64-v3" if platform.machine() == "x86_64" else "armv8-a"
    prewarm(publisher(**settings), "--cpu", levels)
    before = len(nginx.requests())
    cold = reader(**settings, OPKILN_CPU=levels.rpartition(",")[2])
    load(cold)
    load(cold)
    assert counts(cold, "compiles", "remote_hits", "local_hits") == (0, 1, 1)
    assert [line.split()[::2] for line in nginx.requests()[before:]] == [["GET", "200"]] * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64's levels")
def test_code_for_a_newer_cpu_is_not_served(request, publisher, reader):
    settings = settings_for(request, "folder")
    prewarm(publisher(**settings), "--cpu", "x86-64-v4")
    older = reader(**settings, OPKILN_CPU="x86-64-v2")
    load(older)
    assert counts(older, "compiles", "remote_hits") == (1, 0)


def test_refusals_name_the_setting_and_hold_up_only_that_caller(nginx, publisher, reader):
    settings = nginx.settings("ops")
    prewarm(publisher(**settings))
    node = reader(**settings)
    assert "OPKILN_REMOTE_CA" in load(node, 1, OPKILN_REMOTE_CA=None)
    assert "OPKILN_REMOTE_TOKEN" in load(node, 2, OPKILN_REMOTE_TOKEN="wrong")
    assert load(node, OPKILN_REMOTE_CA=None, CURL_CA_BUNDLE=nginx.ca) == ""
    assert counts(node, "compiles", "remote_hits", "remote_errors") == (2, 1, 2)


def test_the_upload_queue_survives_a_restart_and_holds_no_secret(request, nginx, publisher, reader):
    settings = settings_for(request, "basic")
    nginx.stop()
    node = publisher(**settings)
    warning = load(node)
    assert "cannot use the remote cache" in warning
    wait_until(lambda: counts(node, "queued_uploads", "upload_errors") == (1, 1))
    assert_no_secret(node, warning)
    nginx.start()
    load(node)
    wait_for_uploads(node)
    load(reader(**settings), OPKILN_NO_COMPILE=1)


def test_prewarm_publishes_earlier_builds_and_mends_the_store(nginx, publisher, reader):
    settings = nginx.settings("ops")
    node = publisher()
    load(node)
    prewarm(node, **settings)
    for path in nginx.root.glob("ops/v1/*/*"):
        if not path.name.endswith((".claim", ".taken")):
            path.write_bytes(path.read_bytes()[:-1])
    cold = reader(**settings, OPKILN_NO_COMPILE=1)
    assert "is not used" in load(cold, status=1)
    prewarm(node, **settings)
    load(cold)
    before = len(nginx.requests())
    prewarm(node, **settings)
    assert not [line for line in nginx.requests()[before:] if line.startswith("PUT")]
    assert counts(node, "compiles") == (1,)


@pytest.mark.parametrize("kind", ["folder", "basic", "nginx", "s3"])
def test_one_node_builds_and_another_loads(request, kind, publisher, reader, keys):
    settings = settings_for(request, kind)
    builder = publisher(**settings)
    assert load(builder) == ""
    wait_for_uploads(builder)
    assert counts(builder, "compiles", "uploads") == (1, 1)

    cold = reader(**settings, OPKILN_NO_COMPILE=1)
    assert load(cold) == ""
    assert counts(cold, "compiles", "remote_hits") == (0, 1)
    revoked = load(cold, status=1, OPKILN_TRUSTED_KEYS=keys / "other.pub")
    assert "OPKILN_TRUSTED_KEYS" in revoked
    assert_no_secret(builder)
    assert_no_secret(cold, revoked)


@pytest.mark.parametrize("kind", ["nginx", "s3"])
def test_racing_publishers_lose_nothing(request, kind, node):
    suite = Path(opkiln.__file__).parent / "tests" / "cache_tests"
    assert "1 test case" in node.run(suite, "[server]", **settings_for(request, kind)).stdout
    if kind == "nginx":  # The index alone led the reader to each of the 18 records.
        reads = request.getfixturevalue("nginx").requests()[-36:]
        assert [line.endswith(".index 200") for line in reads] == [True, False] * 18


def test_s3_checks_credentials(s3, publisher, reader):
    settings = s3.settings("credentials")
    refused = prewarm(publisher(**settings), status=1, AWS_ACCESS_KEY_ID="reader")
    assert "AccessDenied" in refused.stderr
    prewarm(publisher(**settings))

    node = reader(**{**settings, "AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None})
    wrong = load(node, 1, AWS_ACCESS_KEY_ID="reader", AWS_SECRET_ACCESS_KEY="wrong")
    assert "SignatureDoesNotMatch" in wrong
    profile = f"[ci]\naws_access_key_id = reader\naws_secret_access_key = {S3_SECRET}\n"
    load(node, AWS_SHARED_CREDENTIALS_FILE=node.write("credentials", profile), AWS_PROFILE="ci")
    assert counts(node, "remote_hits", "remote_errors") == (1, 1)


@pytest.mark.parametrize("kind", ["folder", "nginx", "s3"])
def test_a_withdrawn_record_stays_withdrawn_until_that_is_lifted(request, kind, publisher, reader):
    settings = settings_for(request, kind)
    builder, early = publisher(**settings), reader(**settings, OPKILN_NO_COMPILE=1)
    operator = publisher(**{**settings, "AWS_ACCESS_KEY_ID": "operator"})
    prewarm(builder)
    builder.opkiln("prewarm", builder.write("other.cpp", 'extern "C" void other() {}'))
    load(early)
    (listed,) = operator.report("ls", "--remote", "answer.cpp")
    assert listed["trusted"] and abs(listed["published"] - time.time()) < 600
    assert listed["id"][:12] in operator.opkiln("ls", "--remote").stdout
    doctor = operator.report("doctor", status=None)["team"]
    assert doctor["rights"] == ["read", "write", "list"] and doctor["signers"][0]["records"] == 2

    assert "stay" not in operator.opkiln("rm", "--remote", "answer.cpp").stdout
    withdrawal, other = sorted(operator.report("ls", "--remote"), key=lambda row: row["op"])
    assert (withdrawal["kind"], other["op"]) == ("withdrawal", "other.cpp")
    refusal = prewarm(builder, status=1).stderr
    assert f"opkiln rm --remote {withdrawal['id'][:12]}" in refusal
    load(reader(**settings, OPKILN_NO_COMPILE=1), status=1)
    early.stop()
    load(early, status=1)
    assert early.report("ls") == builder.report("ls", "answer.cpp") == []

    time.sleep(2)  # Servers tell whole seconds.
    assert "Removed 0" in operator.opkiln("rm", "--remote", "--older-than=1h").stdout
    assert "Removed 1" in operator.opkiln("rm", "--remote", "--older-than=1s").stdout
    assert operator.report("ls", "--remote") == [withdrawal]
    operator.opkiln("rm", "--remote", withdrawal["id"])
    prewarm(builder)
    load(early)
