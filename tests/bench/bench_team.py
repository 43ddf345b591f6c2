"""Cold nodes, each with a store and a daemon of its own, behind nginx on loopback."""

import functools
import hashlib
import platform
import random
import shutil
import tempfile
from pathlib import Path

from harness import interleave, report, timed
from support.node import Node
from team.servers import Nginx
from team.wheels import DETAILS, KEY, call

NODES = 32
OP = "cpu_adam"
LEVELS = "x86-64,x86-64-v2,x86-64-v3,x86-64-v4" if platform.machine() == "x86_64" else "armv8-a"

# The first load brings the daemon and its store up.
TIMED_LOAD = f"""
    import time, opkiln
    opkiln.load_op("first.cpp", source='extern "C" void first() {{}}')
    start = time.perf_counter()
    opkiln.load_op("{OP}")
    print(time.perf_counter() - start)
"""


def cold_nodes(make_node, server):
    before = len(server.requests())
    nodes = [make_node(**server.settings("ops")) for _ in range(NODES)]
    loads = [node.start_python(f"import opkiln; opkiln.load_op('{OP}')") for node in nodes]
    errors = [load.communicate()[1] for load in loads]
    stats = [node.stats() for node in nodes]
    for node in nodes:
        node.stop()
    assert not any(load.returncode for load in loads), errors
    compiles, hits = (sum(each[name] for each in stats) for name in ("compiles", "remote_hits"))
    requests = (len(server.requests()) - before) / max(hits, 1)
    print(
        f"{NODES} cold nodes: {compiles} compiles, {hits} hits, {requests:.3g} requests each"
        f" (target 0 compiles and 3 requests: {'MISSED' if compiles or requests > 3 else 'met'})"
    )


def cold_hit(make_node, server):
    def load_time(remote_hits, **settings):
        node = make_node(**settings)
        seconds = float(node.python(TIMED_LOAD).stdout)
        node.stop()
        assert node.stats()["remote_hits"] == remote_hits
        return seconds

    times = interleave(
        {
            "HTTP": lambda: load_time(1, **server.settings("ops", tls=False)),
            "HTTPS": lambda: load_time(1, **server.settings("ops")),
            "compiling": lambda: load_time(0),
        },
        rounds=7,
    )
    for scheme in ("HTTP", "HTTPS"):
        case = f"a cold node's {OP} over {scheme}"
        report(case, times[scheme], "compiling", times["compiling"], target=10)


def write_large_wheel(path):
    """900 MB that compress to about 250, as flash-attn's device code does."""
    noise, digest = random.Random(0), hashlib.sha256()
    with open(path, "wb") as file:
        for _ in range(900):
            pieces = [noise.randbytes(1130) for _ in range(250)]
            megabyte = b"".join(piece.ljust(4000, b"\0") for piece in pieces)
            file.write(megabyte)
            digest.update(megabyte)
    return digest.hexdigest()


def large_wheel(make_node, builder, server):
    digest = write_large_wheel(builder.folder / "large.whl")
    stores = {"a folder": {"OPKILN_REMOTE": (builder.folder / "shared").as_uri()}}
    stores["HTTP"] = server.settings("ops", tls=False)
    keep = f"(keep_wheel({KEY}, {DETAILS}, 'large.whl', True, 1), await_uploads())"
    for settings in stores.values():
        call(builder, keep, OPKILN_SIGNING_KEY="team.key", **settings)
    (builder.folder / "large.whl").unlink()

    def fetch_time(settings):
        node = make_node(**settings)
        seconds = timed(lambda: call(node, f"len(fetch_wheel({KEY}, '{digest}'))"))()
        node.stop()
        shutil.rmtree(node.folder)
        return seconds

    def unpack_and_hash():
        plain = builder.folder / "plain"
        builder.run("zstd", "-dq", "--no-sparse", f"shared/v1/blobs/{digest}", "-o", plain)
        builder.run("openssl", "sha256", plain)
        plain.unlink()

    contenders = {name: functools.partial(fetch_time, each) for name, each in stores.items()}
    times = interleave({**contenders, "floor": timed(unpack_and_hash)}, rounds=3, warmup=0)
    for name in stores:
        report(f"a wheel of 900 MB from {name}", times[name], "zstd and sha256", times["floor"])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        server = Nginx(folder / "nginx")
        builder = Node(folder / "builder", **server.settings("ops"))

        def make_node(**settings):
            trusted = builder.folder / "team.pub"
            return Node(tempfile.mkdtemp(dir=folder), OPKILN_TRUSTED_KEYS=trusted, **settings)

        try:
            builder.opkiln("keygen", "team")
            builder.opkiln("prewarm", OP, "--cpu", LEVELS, OPKILN_SIGNING_KEY="team.key")
            cold_nodes(make_node, server)
            cold_hit(make_node, server)
            large_wheel(make_node, builder, server)
        finally:
            builder.stop()
            server.stop()


main()
