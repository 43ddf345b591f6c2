"""Prints a bucket's address and credentials as botocore finds them, for aws_settings.cpp."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

# A C program that uses the wheel has no Python of its own, but botocore lies beside the package.
sys.path.append(str(Path(__file__).absolute().parents[3]))

import botocore.config
import botocore.session

REFUSED = 3
MARGIN_SECONDS = 300


class AddressedError(Exception):
    """Carries the URL of a request that is not sent."""


def _stop_before_sending(request: Any, **_: Any) -> None:
    raise AddressedError(request.url)


def _address(session: Any, bucket: str) -> dict[str, str]:
    # AWS's other libraries read AWS_REGION, and it is what EKS sets.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    endpoint = None
    if "ignore_configured_endpoint_urls" not in session.SESSION_VARIABLES:  # Before 1.31.
        named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        endpoint = named or session.get_scoped_config().get("endpoint_url")
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    client = session.create_client("s3", region, endpoint_url=endpoint, config=unsigned)
    client.meta.events.register("request-created", _stop_before_sending)
    try:
        client.head_object(Bucket=bucket, Key="key")
    except AddressedError as addressed:
        url = str(addressed).rpartition("/")[0]
    ca_file = session.get_config_variable("ca_bundle")
    return {"bucket_url": url, "region": region, "ca_file": ca_file and os.path.abspath(ca_file)}


def _credentials(session: Any) -> dict[str, Any]:
    found = session.get_credentials()
    if found is None:
        return {"seconds": MARGIN_SECONDS}
    keys = found.get_frozen_credentials()
    expiry = getattr(found, "_expiry_time", None)
    left = expiry.timestamp() - time.time() if expiry else 2 * MARGIN_SECONDS
    return {
        "method": found.method,
        "access_key": keys.access_key,
        "secret_key": keys.secret_key,
        "session_token": keys.token,
        "seconds": int(max(left - MARGIN_SECONDS, left / 2)),
    }


def main(bucket: str) -> int:
    for name, value in list(os.environ.items()):
        if name.startswith("AWS_"):
            # Secrets that were read from files often end in a newline.
            os.environ[name] = value.strip("\r\n")
            if not os.environ[name]:
                del os.environ[name]
    try:
        session = botocore.session.get_session()
        fields = {**_address(session, bucket), **_credentials(session)}
    except Exception as error:
        fields = {"error": error}
    for name, field in fields.items():
        print(f"\n{name}: {' '.join(str(field or '').splitlines())}", flush=True)
    return REFUSED if "error" in fields else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
