"""AWS's credentials and addresses. Every service that they lead to is a mock on loopback."""

import datetime
import json
import re
import sys
import time

import pytest
from team.ops import load, prewarm

KEYS = "aws_access_key_id = FILE\naws_secret_access_key = secret\n"


@pytest.fixture
def bucket(scripted):
    return scripted()


@pytest.fixture
def user(reader, bucket):
    node = reader(
        OPKILN_REMOTE="s3://ops/team", AWS_ENDPOINT_URL=bucket.url, no_proxy=None, NO_PROXY=None
    )
    node.env["HOME"] = node.folder
    return node


def signer(request):
    """The key and the region."""
    found = re.search(r"Credential=(\w*)/\d+/([^/]*)", request.headers["Authorization"] or "")
    return found and " ".join(found.groups())


def role(key, seconds=3600):
    end = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=seconds)
    return {
        "AccessKeyId": key,
        "SecretAccessKey": "secret",
        "Token": "token",
        "SessionToken": "token",
        "Expiration": end.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


@pytest.mark.parametrize(
    "credentials, config, variables, expected",
    [
        (
            "[default]\r\nAWS_ACCESS_KEY_ID: FILE\r\naws_secret_access_key: s\r\n",
            "",
            {},
            "FILE us-east-1",
        ),
        (
            f"[dev]\n{KEYS}",
            "[profile dev]\nsts =\n  region = us-west-2\nregion = eu-west-1\n",
            {"AWS_DEFAULT_PROFILE": "dev"},
            "FILE eu-west-1",
        ),
        (
            "",
            f'[profile "my dev"]\n{KEYS}',
            {"AWS_PROFILE": "my dev", "AWS_REGION": "ap-south-1"},
            "FILE ap-south-1",
        ),
        (
            f"[default]\n{KEYS}",
            "",
            {"AWS_ACCESS_KEY_ID": "ENV\n", "AWS_SECRET_ACCESS_KEY": "s\n", "AWS_PROFILE": ""},
            "ENV us-east-1",
        ),
    ],
)
def test_files_are_read_as_botocore_reads_them(
    user, bucket, credentials, config, variables, expected
):
    user.write(".aws/credentials", credentials)
    user.write(".aws/config", config)
    assert load(user, **variables) == ""
    assert {signer(request) for request in bucket.seen} == {expected}
    assert bucket.seen[0].path.startswith("/ops/team/v1/keys/")


def test_a_mistyped_profile_is_named_and_mending_the_file_is_noticed(user, bucket):
    user.write(".aws/credentials", f"[default]\n{KEYS}")
    assert "(dve) could not be found" in load(user, AWS_PROFILE="dve") and not bucket.seen
    user.write(".aws/credentials", f"[dve]\n{KEYS}")
    assert load(user, 1, AWS_PROFILE="dve") == "" and bucket.seen


def test_a_services_endpoint_with_virtual_addressing(user, bucket):
    """The mock is the proxy, so that no name is resolved."""
    config = f"[default]\n{KEYS}services = own\ns3 =\n  addressing_style = virtual\n"
    user.write(
        ".aws/config", config + "[services own]\ns3 =\n  endpoint_url = http://objects.invalid\n"
    )
    load(user, AWS_ENDPOINT_URL=None, http_proxy=bucket.url)
    assert bucket.seen[0].path.startswith("http://ops.objects.invalid/team/v1/keys/")


def test_a_bucket_in_another_region_is_followed(user, bucket, keys):
    moved = 301, {"x-amz-bucket-region": "eu-north-1"}
    bucket.script = lambda request: signer(request) != "ENV eu-north-1" and moved
    prewarm(
        user,
        AWS_ACCESS_KEY_ID="ENV",
        AWS_SECRET_ACCESS_KEY="s",
        OPKILN_SIGNING_KEY=keys / "team.key",
    )
    assert [signer(request) for request in bucket.seen].count("ENV us-east-1") == 1


def test_a_containers_role_is_refreshed_before_it_expires(user, bucket, scripted):
    issued = []

    def agent(_):
        issued.append(f"ROLE{len(issued)}")
        return 200, {}, json.dumps(role(issued[-1], 6 if len(issued) <= 2 else 3600)).encode()

    user.env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = scripted(agent).url
    load(user, 1)
    first = signer(bucket.seen[0])
    time.sleep(3)
    load(user, 2)
    asked = len(issued)
    load(user, 3)
    assert first.startswith("ROLE") and signer(bucket.seen[-1]) != first and len(issued) == asked
    assert bucket.seen[-1].headers["x-amz-security-token"] == "token"


def test_a_web_identity(user, bucket, scripted):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in role("WEB").items())
    result = "AssumeRoleWithWebIdentityResult"
    reply = f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>"
    sts = scripted(lambda _: (200, {}, reply.encode()))
    user.write("token", "signed-by-the-cluster")
    identity = {
        "AWS_WEB_IDENTITY_TOKEN_FILE": "token",
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/ci",
    }
    load(user, **identity, AWS_ENDPOINT_URL_STS=sts.url)
    assert (
        b"signed-by-the-cluster" in sts.seen[0].body and signer(bucket.seen[0]) == "WEB us-east-1"
    )


def test_an_instances_role(user, bucket, scripted):
    def metadata(request):
        text = json.dumps(role("INSTANCE")) if request.path.endswith("/builder") else "builder"
        return 200, {}, text.encode()

    user.env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = scripted(metadata).url
    report = user.report("doctor", status=None, AWS_EC2_METADATA_DISABLED=None)["team"]
    assert "iam-role" in report["identity"] and "INSTANCE" not in report["identity"]
    assert signer(bucket.seen[0]) == "INSTANCE us-east-1"


def test_a_credential_process(user, bucket):
    script = user.write("issue.py", f"print({json.dumps({**role('PROCESS'), 'Version': 1})!r})")
    user.write(".aws/config", f"[default]\ncredential_process = {sys.executable} {script}\n")
    load(user)
    assert signer(bucket.seen[0]) == "PROCESS us-east-1"


def test_an_unsigned_request_that_is_denied_says_so(user, bucket):
    bucket.script = lambda _: (403, {}, b"<Error><Code>AccessDenied</Code></Error>")
    assert "unsigned" in load(user, 1)
    assert load(user, 2) == ""
    assert "unsigned" in load(user, 3, status=1, OPKILN_NO_COMPILE=1)
    assert any("unsigned" in each for each in user.report("doctor", status=1)["problems"])
