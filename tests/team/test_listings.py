"""A listing is whole, or it is an error."""

from urllib.parse import parse_qs, quote, urlsplit

import pytest
from team.ops import prewarm

S3_KEYS = {"AWS_ACCESS_KEY_ID": "me", "AWS_SECRET_ACCESS_KEY": "secret"}


def s3_page(keys, token=None, is_truncated=None):
    is_truncated = bool(token) if is_truncated is None else is_truncated
    parts = [f"<IsTruncated>{str(is_truncated).lower()}</IsTruncated>"]
    parts += [f"<Contents><Key>{key}</Key></Contents>" for key in keys]
    if token:
        parts.append(
            f"<NextContinuationToken>{token.replace('&', '&amp;')}</NextContinuationToken>"
        )
    return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()


@pytest.fixture
def bucket(scripted, publisher):
    """A publisher of two ops, and a function that sets the listing's pages by their tokens."""
    server = scripted()
    node = publisher(OPKILN_REMOTE="s3://ops/team", AWS_ENDPOINT_URL=server.url, **S3_KEYS)
    prewarm(node, node.write("other.cpp", 'extern "C" void other() {}'))

    def set_pages(make_pages):
        pages = make_pages([path[5:] for path in server.objects if path.endswith(".index")])

        def script(request):
            query = parse_qs(urlsplit(request.path).query)
            token = query.get("continuation-token", [None])[0]
            assert not token or f"?continuation-token={quote(token, safe='')}&" in request.path
            return "list-type" in query and pages[token]

        server.script = script

    return node, set_pages


def test_s3s_pages_are_followed_by_their_tokens_and_none_is_skipped(bucket):
    node, set_pages = bucket
    odd = "1/a+b=&c"
    set_pages(
        lambda keys: {None: s3_page(keys[:1], odd), odd: s3_page([], "3"), "3": s3_page(keys[1:])}
    )
    assert len(node.report("ls", "--remote")) == 2
    for second, complaint in [
        (s3_page([], is_truncated=True), "no token"),
        (s3_page([], "2"), "twice"),
        ((403, {}), "HTTP 403"),
        ((200, {}, b"<html>Welcome</html>"), "some other page"),
    ]:
        set_pages(lambda keys, second=second: {None: s3_page(keys[:1], "2"), "2": second})
        assert complaint in node.opkiln("ls", "--remote", status=1).stderr


def test_a_web_page_is_not_taken_for_a_listing(scripted, publisher):
    server = scripted()
    node = publisher(OPKILN_REMOTE=server.url)
    prewarm(node)
    before = dict(server.objects)
    server.objects["/v1/keys/"] = b'<html><a href="/login?next=/v1/keys/">Sign in</a></html>'
    for command in (["ls"], ["rm", "--older-than=0s"]):
        assert "some other page" in node.opkiln(*command, "--remote", status=1).stderr
    assert before.items() <= server.objects.items()
    server.objects["/v1/keys/"] = b"<html><head><title>Index of /v1/keys/</title></head></html>"
    assert node.report("ls", "--remote") == []
