"""Past each limit of docs/reference.md: a refusal that names it, little memory, and no harm."""

import contextlib
import os
import re
import shutil
import socket
import sqlite3
import struct
import sys
from pathlib import Path

import pytest
from support.node import COMMAND
from team.frames import zeros
from team.ops import counts, load, prewarm
from team.servers import ScriptedServer

pytestmark = pytest.mark.unsanitized

MIB, GIB = 1 << 20, 1 << 30
SMALL = 40 * MIB  # A daemon or a command that has read nothing large.

# A process's peak starts at its parent's size, so a small one stands between us and it.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
sys.exit(status)
"""


def hollow(path, size, start=b""):
    """A file that takes no room on the disk."""
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def refusal(node, arguments, **options):
    code = f"import opkiln; opkiln.load_op({arguments})"
    return node.python(code, status=1, **options).stderr.splitlines()[-1]


def assert_daemon_serves_on(node, peak=SMALL):
    daemon = node.report("daemon", "status")["pid"]
    used = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon}/status").read_text())[1]) << 10
    print(f"the daemon's peak was {used // MIB} MiB")
    assert used < peak
    load(node)
    assert (node.store / "daemon.log").read_text().count("started") == 1


def test_sources(node):
    hollow(node.folder / "huge.cpp", 8 * GIB)
    hollow(node.write("op/op.toml", ""), 8 * GIB)
    node.write("small.cpp", "")
    for arguments, culprit in {
        "'huge.cpp'": "huge.cpp",
        "'./op'": "op.toml",
        "'small.cpp', flags=['@huge.cpp']": "huge.cpp",
        "'text.cpp', source=' ' * ((64 << 20) + 1)": "text.cpp",
    }.items():
        message = refusal(node, arguments)
        assert f"{culprit} is over the limit of 64 MiB for a source file. Split it." in message
    assert_daemon_serves_on(node)


def test_a_source_that_never_ends(node):
    node.write("small.cpp", "")
    assert "over the limit of 64 MiB" in refusal(node, "'small.cpp', flags=['@/dev/zero']")
    assert_daemon_serves_on(node, SMALL + 64 * MIB)


def test_a_header(node):
    node.write("huge.h", "").write_bytes(b"//" + b" " * 64 * MIB)
    node.write("op.cpp", '#include "huge.h"\nextern "C" void nothing() {}')
    assert "huge.h is over the limit of 64 MiB" in refusal(node, "'op.cpp'")
    assert_daemon_serves_on(node)


def test_an_artifact(node):
    """The linker's output is padded, since a real one of this size takes long to write."""
    padding = """\
        #!/bin/sh
        g++ "$@" || exit
        for word; do case $word in */opkiln_output) truncate -s 513M "$word"; esac; done
    """
    node.write("padding-cxx", padding).chmod(0o755)
    node.write("op/op.toml", 'sources = ["op.cpp"]\ncompiler = "system"')
    node.write("op/op.cpp", 'extern "C" void nothing() {}')
    message = refusal(node, "'./op'", CXX=node.folder / "padding-cxx")
    assert "over the limit of 512 MiB for what a build makes. Split the op" in message
    assert counts(node, "records") == (0,)
    assert_daemon_serves_on(node)


def message(*parts):
    sizes = [len(part) for part in parts]
    return b"OPKN" + struct.pack(f"{3 + len(parts)}I", 2, 1, len(parts), *sizes) + b"".join(parts)


def test_messages(node):
    load(node)
    items = 16 * MIB
    for request, answer in {
        b"OPKN" + struct.pack("5I", 2, 1, 2, GIB, 1): b"over the limit of 1024 MiB. Split",
        b"OPKN" + struct.pack("4I", 2, 1, 1, GIB) + b"no more comes": b"",
        message(b"\x91" * MIB): b"cannot decode",
        message(b"\xdb\xff\xff\xff\xff"): b"cannot decode",
        message(b"\xdd" + struct.pack(">I", items) + bytes(items)): b"limit of 2000000 items. Use",
    }.items():
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(node.report("daemon", "status")["socket"])
            peer.sendall(request)
            peer.shutdown(socket.SHUT_WR)
            assert answer in peer.recv(4096)
    assert_daemon_serves_on(node, SMALL + 2 * items)


@pytest.fixture
def team(tmp_path, make_node):
    """A publisher that has built the op, and the settings of those who trust it."""
    remote = f"file://{tmp_path}/team"
    publisher = make_node(OPKILN_REMOTE=remote, OPKILN_SIGNING_KEY=tmp_path / "key.key")
    publisher.opkiln("keygen", tmp_path / "key")
    prewarm(publisher)
    return publisher, {"OPKILN_REMOTE": remote, "OPKILN_TRUSTED_KEYS": tmp_path / "key.pub"}


def test_entries_of_a_team_store(team, make_node, tmp_path):
    node = make_node(**team[1], OPKILN_REMOTE_TIMEOUT=60)
    (slot,), (blob,) = ((tmp_path / "team/v1" / name).iterdir() for name in ("keys", "blobs"))
    for path, content, cause in [
        (slot, None, "over the limit"),
        (slot, zeros(8 * GIB, 8 * GIB), "over the limit"),
        (slot, zeros(8 * GIB, 1000), "damaged"),
        (slot, zeros(8 * GIB, None), "not a zstd frame of known size"),
        (blob, None, "over the limit"),
        (blob, zeros(48 * MIB, 48 * MIB), "over the limit"),
    ]:
        sound = path.read_bytes()
        hollow(path, len(content) if content else 8 * GIB, content or sound)
        warning = load(node, status=1, OPKILN_NO_COMPILE=1)
        assert "is not used" in warning and cause in warning
        path.write_bytes(sound)
    assert_daemon_serves_on(node)
    assert counts(node, "compiles", "remote_hits") == (0, 1)


def test_a_server_that_sends_without_end(make_node):
    def flood(request):
        if request.path.endswith(".index"):
            request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                request.wfile.write(bytes(MIB))

    server = ScriptedServer(flood)
    try:
        node = make_node(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=60)
        assert "over the limit" in load(node)
        assert_daemon_serves_on(node, SMALL + 2 * 64 * MIB)
    finally:
        server.stop()


def test_a_frame_in_the_local_store(node):
    for table in ("artifacts", "records"):
        load(node)
        with contextlib.closing(sqlite3.connect(node.store / "store.db")) as database, database:
            database.execute(f"UPDATE {table} SET data = ?", [zeros(8 * GIB, 8 * GIB)])
        node.stop()
        (node.store / "daemon.log").unlink()
        shutil.rmtree(node.store / "files")  # Or the artifact would not be read.
        load(node)
        assert_daemon_serves_on(node)
    assert counts(node, "compiles", "damaged") == (3, 2)


def test_bundles(team, make_node, tmp_path):
    publisher, trusting = team
    path = tmp_path / "ops.bundle"
    publisher.opkiln("export", path)
    sound = path.read_bytes()
    record = sound.index(b"\n") + 1
    artifact = record + 8 + struct.unpack_from("<Q", sound, record)[0]
    bomb = zeros(48 * MIB, 48 * MIB)
    node = make_node(**trusting)
    for size, start, cause in [
        (16 * GIB + 1, sound, "over the limit of 16 GiB. Export fewer names"),
        (8 * GIB, sound[:record] + struct.pack("<Q", 4 * GIB), "over the limit"),
        (8 * GIB, sound[:artifact] + struct.pack("<Q", 4 * GIB), "over the limit"),
        (8 * GIB, sound[:artifact] + struct.pack("<Q", len(bomb)) + bomb, "it holds 50331648"),
        (8 * GIB, sound, "bytes after its end"),
    ]:
        hollow(path, size, start)
        result = node.run(sys.executable, "-c", MEASURED, COMMAND, "import", path, status=1)
        assert cause in result.stderr and "Nothing was imported" in result.stderr
        assert int(result.stdout) < SMALL
    assert counts(node, "records") == (0,)
    path.write_bytes(sound)
    node.opkiln("import", path)


@pytest.mark.slow
def test_a_source_just_within_its_limit(node):
    code = """
        import opkiln
        source = 'extern "C" int answer() { return 42; } //'.ljust(64 << 20)
        assert opkiln.load_op("text.cpp", source=source).answer() == 42
    """
    node.python(code)
    assert_daemon_serves_on(node, 10 * 64 * MIB)


@pytest.mark.slow
def test_real_artifacts_on_either_side_of_their_limit(node):
    source = """
        static char table[MIB << 20] = {7};
        extern "C" int next(long index) { return table[index]++; }
    """
    node.write("op/op.cpp", source)
    node.write("op/op.toml", 'sources = ["op.cpp"]\ncompiler = "system"')
    assert "over the limit of 512 MiB" in refusal(node, "'./op', defines={'MIB': 512}")
    assert_daemon_serves_on(node)
    for _ in range(2):
        node.python(
            "import opkiln; assert opkiln.load_op('./op', defines={'MIB': 511}).next(0) == 7"
        )
    assert counts(node, "local_hits") == (1,)
    assert_daemon_serves_on(node, SMALL + 2 * 512 * MIB)  # A build, and the copy for its reply.
