import threading

import pytest
from support.node import COMMAND, wait_until
from team.frames import stored
from team.ops import counts, load, prewarm, write_op
from team.servers import PASSWORD, TOKEN

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "me", "AWS_SECRET_ACCESS_KEY": PASSWORD}


def test_a_stalling_store_costs_one_timeout(scripted, reader):
    server = scripted(lambda request: request.server.stopping.wait())
    node = reader(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=0.3)
    assert "OPKILN_REMOTE_TIMEOUT" in load(node, 1)
    assert load(node, 2) == ""
    assert counts(node, "compiles", "remote_errors") == (2, 1)
    assert len(server.seen) == 1


def test_a_load_does_not_wait_for_its_upload(scripted, publisher):
    allowed = threading.Event()
    server = scripted(lambda request: request.command == "PUT" and not allowed.wait())
    node = publisher(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=60)
    job = node.start_python(f"import opkiln; opkiln.load_op('{write_op(node)}'); print(flush=True)")
    job.stdout.readline()
    assert not server.objects and job.poll() is None
    allowed.set()
    job.communicate()
    assert "/v1/blobs/" in next(iter(server.objects))


def test_a_full_store_fails_prewarm_but_not_a_load(scripted, publisher):
    server = scripted(lambda request: request.command == "PUT" and (507, {}))
    node = publisher(OPKILN_REMOTE=server.url)
    assert "1 of this machine's uploads to the remote cache is left" in load(node)
    message = prewarm(node, status=1).stderr
    assert "answer" in message and "it is full" in message
    server.script = lambda request: None
    prewarm(node)
    assert counts(node, "compiles", "uploads", "queued_uploads") == (1, 1, 0)


def test_a_passing_fault_is_retried(scripted, publisher):
    server = scripted(lambda request: len(request.server.seen) % 3 == 0 and (503, {}))
    node = publisher(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=60)
    prewarm(node)
    assert counts(node, "uploads", "remote_errors", "upload_errors") == (1, 0, 0)


@pytest.mark.parametrize("reply", [{}, {"Content-Length": 1 << 40}])
def test_a_server_that_answers_everything_is_given_up_on(scripted, reader, reply):
    node = reader(OPKILN_REMOTE=scripted(lambda request: (200, reply)).url)
    assert "is the URL right" in load(node, OPKILN_REMOTE_TIMEOUT=60)


def test_a_late_index_does_not_hide_a_newer_record(scripted, publisher, reader, keys):
    held, released = threading.Event(), threading.Event()

    def hold_first_index(request):
        if request.command == "PUT" and request.path.endswith(".index") and not held.is_set():
            held.set()
            released.wait()

    server = scripted(hold_first_index)
    slow = publisher(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=60)
    job = slow.start(COMMAND, "prewarm", write_op(slow))
    wait_until(held.is_set)
    prewarm(publisher(OPKILN_REMOTE=server.url), OPKILN_SIGNING_KEY=keys / "other.key")
    released.set()
    job.communicate()
    for key in ("team.pub", "other.pub"):
        server.seen.clear()
        load(reader(OPKILN_REMOTE=server.url), OPKILN_TRUSTED_KEYS=keys / key, OPKILN_NO_COMPILE=1)
        assert len(server.seen) == 2


def test_a_newer_opkilns_index_is_not_overwritten(scripted, publisher, reader):
    newer = stored(b"opkiln catalog 2\nand whatever follows in that")
    server = scripted(lambda request: request.path.endswith(".index") and (200, {}, newer))
    prewarm(publisher(OPKILN_REMOTE=server.url))
    load(reader(OPKILN_REMOTE=server.url), OPKILN_NO_COMPILE=1)
    assert not any(seen.command == "PUT" and seen.path.endswith(".index") for seen in server.seen)


def test_secrets_follow_no_redirect(scripted, publisher, reader):
    mirror = scripted()
    prewarm(publisher(OPKILN_REMOTE=mirror.url))
    mirror.seen.clear()
    front = scripted(lambda request: (307, {"Location": mirror.url + request.path}))
    with_password = front.url.replace("//", f"//me:{PASSWORD}@")
    load(reader(OPKILN_REMOTE=front.url, OPKILN_REMOTE_TOKEN=TOKEN), OPKILN_NO_COMPILE=1)
    load(reader(OPKILN_REMOTE=with_password), OPKILN_NO_COMPILE=1)
    s3 = reader(OPKILN_REMOTE="s3://ops", AWS_ENDPOINT_URL=front.url, AWS_SESSION_TOKEN=TOKEN)
    assert "HTTP 307" in load(s3, **CREDENTIALS)

    assert front.seen[-1].headers["x-amz-security-token"] == TOKEN
    assert "x-amz-security-token" in front.seen[-1].headers["Authorization"]
    assert all("Authorization" in request.headers for request in front.seen)
    assert len(mirror.seen) == 4
    assert not any("Authorization" in request.headers for request in mirror.seen)


def test_s3_denies_access_to_what_is_absent(scripted, reader):
    denied = b"<Error><Code>AccessDenied</Code></Error>"
    server = scripted(lambda request: (403, {}, denied))
    node = reader(OPKILN_REMOTE="s3://ops", AWS_ENDPOINT_URL=server.url, **CREDENTIALS)
    assert load(node) == ""
    assert server.seen


def test_the_proxy_is_the_callers_and_not_the_daemons(scripted, reader):
    origin, proxy = scripted(), scripted()
    node = reader(OPKILN_REMOTE=origin.url, no_proxy=None, NO_PROXY=None)
    load(node, 1, http_proxy=proxy.url)
    assert not origin.seen and proxy.seen[0].path.startswith(origin.url)
    proxy.seen.clear()
    load(node, 2)
    load(node, 3, http_proxy=proxy.url, no_proxy="127.0.0.1")
    assert origin.seen and not proxy.seen


def test_a_wrong_remote_is_named_without_its_secret(node):
    message = load(node, status=1, OPKILN_REMOTE=f"ftp://me:{PASSWORD}@127.0.0.1")
    assert "OPKILN_REMOTE must start with" in message and PASSWORD not in message


@pytest.mark.parametrize("host", ["store.invalid", "127.0.0.1.invalid", "localhost.invalid"])
def test_no_secret_goes_to_another_machine_unencrypted(scripted, reader, host):
    proxy = scripted()  # It would get any request, so no such host is ever looked for.
    node = reader(http_proxy=proxy.url, no_proxy=None, NO_PROXY=None)
    for settings in (
        {"OPKILN_REMOTE": f"http://{host}/ops", "OPKILN_REMOTE_TOKEN": TOKEN},
        {"OPKILN_REMOTE": f"http://me:{PASSWORD}@{host}/ops"},
    ):
        message = load(node, status=1, **settings)
        assert "unencrypted. Use https://" in message
        assert TOKEN not in message and PASSWORD not in message
    assert proxy.seen == []
    load(node, OPKILN_REMOTE=f"http://{host}/ops")
    assert proxy.seen
