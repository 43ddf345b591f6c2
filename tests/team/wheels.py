"""Stands in for the installer: keeps, lists and fetches wheels through opkiln._native."""

import json

KEY = {
    "source": "5" * 64,
    "settings": "0" * 64,
    "torch": "2.16.0+cu132 (git abc123)",
    "python": "cpython-311-x86_64-linux-gnu",
}
DETAILS = {
    "name": "flash-attn",
    "version": "2.8.3",
    "file_name": "flash_attn-2.8.3-cp311-cp311-linux_x86_64.whl",
    "metadata": "Name: flash_attn\nAuthor: Zoë\n",
    "variables": {"FLASH_ATTN_CUDA_ARCHS": "", "DEBUG": "d" * 64},
    "gpus": ["sm_80", "compute_90"],
    "targets": ["sm_80", "sm_90", "compute_90"],
    "glibc": 2032,
    "cpu_features": [],
    "uses_torch": True,
}


def call(node, expression, **options):
    """The value of an expression over opkiln._native's names, in a new process."""
    code = "import hashlib, json\nfrom opkiln._native import *\n"
    result = node.python(f"{code}print(json.dumps({expression}))", **options)
    return result.stderr if result.returncode else json.loads(result.stdout)


def keep(node, content=b"wheel", key=KEY, publish=True, **changes):
    (node.folder / "built.whl").write_bytes(content)
    details = {**DETAILS, **changes}
    call(node, f"(keep_wheel({key}, {details}, 'built.whl', {publish}, 7000), await_uploads())")


def find(node, key=KEY, everywhere=True, **options):
    return call(node, f"find_wheels({key}, {everywhere})", **options)


def fetch(node, digest, key=KEY, **options):
    """The digest of the file that it is given, or None."""
    hashed = "hashlib.sha256(open(path, 'rb').read()).hexdigest()"
    return call(node, f"(path := fetch_wheel({key}, '{digest}')) and {hashed}", **options)
