"""Networks that reset, throttle and crawl, and jobs that end before their uploads."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.extensions import Project, source
from support.node import COMMAND, wait_until
from team.ops import counts, daemon_peak, load, prewarm, write_large_op, write_op
from team.servers import RESET, unreliable

FETCH_ONLY = {"OPKILN_NO_COMPILE": 1}


def is_blob(request):
    return request.command == "GET" and "/blobs/" in request.path


def load_file(node, path, **options):
    return node.python(f"import opkiln; opkiln.load_op('{path}')", **options).stderr


@pytest.mark.parametrize(
    "ops, share, delay", [(20, 0.3, 0), pytest.param(1000, 0.05, 0.05, marks=pytest.mark.slow)]
)
def test_all_ops_are_published_and_load_while_requests_fail(
    scripted, publisher, reader, ops, share, delay
):
    server = scripted(unreliable(share / 2, delay))
    builder = publisher(OPKILN_REMOTE=server.url)
    paths = [builder.write(f"{n}.cpp", f'extern "C" int n() {{ return {n}; }}') for n in range(ops)]
    builder.opkiln("prewarm", *paths)
    server.script = unreliable(share, delay)
    node = reader(OPKILN_REMOTE=server.url, **FETCH_ONLY)
    code = f"for n in range({ops}): assert opkiln.load_op(f'{builder.folder}/{{n}}.cpp').n() == n"
    node.python(f"import opkiln\n{code}")
    assert counts(node, "remote_hits", "remote_errors") == (ops, 0)


def test_retry_after_is_heeded(scripted, publisher, reader):
    server = scripted()
    prewarm(publisher(OPKILN_REMOTE=server.url))
    times = []
    server.script = lambda _: (
        times.append(time.monotonic()) or (len(times) == 1 and (429, {"Retry-After": 1}))
    )
    load(reader(OPKILN_REMOTE=server.url, **FETCH_ONLY))
    assert len(times) == 3 and times[1] - times[0] >= 1


def test_only_one_who_cannot_compile_waits_an_outage_out(scripted, publisher, reader):
    server = scripted()
    prewarm(publisher(OPKILN_REMOTE=server.url))
    server.script = lambda _: RESET
    node = reader(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=0.1)
    assert "Going on without it" in load(node, 1)
    error = load(node, status=1, **FETCH_ONLY).rpartition("Error: ")[2]
    assert f"cannot use the remote cache {server.url}" in error and "nothing like" not in error

    node = reader(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=0.5)
    load(node, 1)
    server.seen.clear()
    server.script = lambda _: len(server.seen) < 7 and (503, {})
    load(node, **FETCH_ONLY)


def test_a_large_artifact_comes_slowly_and_in_pieces_once_for_all_ranks(
    scripted, publisher, reader
):
    server = scripted()
    builder = publisher(OPKILN_REMOTE=server.url)
    path = write_large_op(builder, 64 << 20)
    builder.opkiln("prewarm", path)
    server.seen.clear()
    server.bytes_per_second = 32 << 20
    server.script = lambda request: setattr(request, "cut_after", 24 << 20)
    node = reader(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=0.5, **FETCH_ONLY)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: load_file(node, path), range(3)))
    ranges = [request.headers["Range"] for request in server.seen if is_blob(request)]
    assert ranges == [None, f"bytes={24 << 20}-", f"bytes={48 << 20}-"]
    assert daemon_peak(node) < 48 << 20
    assert node.report("verify")["sound"] == 1


def test_a_download_starts_again_if_the_server_ignores_ranges(scripted, publisher, reader):
    server = scripted()
    prewarm(publisher(OPKILN_REMOTE=server.url))

    def cut_once(request):
        if is_blob(request):
            request.cut_after = None if request.headers["Range"] else 100
            return 200, {"ETag": '"any"'}, server.objects[request.path]

    server.script = cut_once
    load(reader(OPKILN_REMOTE=server.url, **FETCH_ONLY))


def test_a_slow_answer_and_a_slow_compiler_are_no_outage(scripted, publisher, reader):
    server = scripted()
    builder = publisher(OPKILN_REMOTE=server.url)
    compiler = builder.write("cxx", '#!/bin/sh\nsleep "${START:-0}"\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    path = write_large_op(builder, 1)
    builder.opkiln("prewarm", path, CXX=compiler)
    server.script = lambda _: time.sleep(0.6)
    node = reader(OPKILN_REMOTE=server.url, OPKILN_REMOTE_TIMEOUT=1.5, CXX=compiler, START=0.3)
    load(node)
    load_file(node, path)
    assert counts(node, "remote_hits", "remote_errors") == (1, 0)


def test_a_cdns_403_is_a_miss(scripted, publisher, reader):
    server = scripted()
    prewarm(publisher(OPKILN_REMOTE=server.url))
    server.script = lambda request: request.path not in server.objects and (403, {})
    node = reader(OPKILN_REMOTE=server.url)
    assert load(node, 1) == ""
    load(node, **FETCH_ONLY)
    assert "denies access" in load(node, 2, status=1, **FETCH_ONLY)


def test_a_server_may_allow_one_write_a_second_to_a_name(scripted, publisher):
    written = {}

    def limit(request):
        if request.command == "PUT":
            if time.monotonic() - written.get(request.path, -1) < 1:
                return 429, {}
            written[request.path] = time.monotonic()

    node = publisher(OPKILN_REMOTE=scripted(limit).url)
    node.write("k.cu", "__global__ void k(float* x) { *x = 1; }")
    assert "5 published" in node.opkiln("prewarm", "k.cu", "--arch=7.5;8.0;8.6;9.0").stderr


def test_an_extensions_objects_are_fetched_side_by_side(scripted, publisher, reader):
    server = scripted()
    projects = [Project(make(OPKILN_REMOTE=server.url)) for make in (publisher, reader)]
    names = [f"part{n}.cpp" for n in range(8)]
    for number, project in enumerate(projects):
        project.write("main.cpp", source(number))
        for n, name in enumerate(names):
            project.write(name, f"int part{n};")
    projects[0].answer("main.cpp", *names)
    all_asked = threading.Barrier(len(names))
    server.script = lambda request: is_blob(request) and all_asked.wait(30) < 0
    assert (
        projects[1].answer("main.cpp", *names, env={"OPKILN_REMOTE_TIMEOUT": 60, "MAX_JOBS": 1})
        == 1
    )
    assert not all_asked.broken and counts(projects[1].node, "remote_hits") == (len(names),)


def test_a_container_that_ends_with_its_job_loses_no_upload(scripted, publisher, reader):
    server = scripted(lambda _: time.sleep(0.05))
    node = publisher(OPKILN_REMOTE=server.url)
    container = [
        "unshare",
        *["--map-root-user"] * (os.geteuid() != 0),
        "--pid",
        "--fork",
        "--mount-proc",
    ]
    node.run(*container, sys.executable, "-c", f"import opkiln; opkiln.load_op('{write_op(node)}')")
    load(reader(OPKILN_REMOTE=server.url, **FETCH_ONLY))
    node.write("Makefile", "main: main.o\n\t$(CC) main.o -o main\n")
    node.write("main.c", "int main(void) { return 0; }")
    node.run(*container, COMMAND, "run", "--", "make")
    assert counts(node, "queued_uploads") == (0,) and len(node.report("ls", "--remote")) == 2


def test_stopping_the_daemon_waits_for_uploads_and_tells_of_those_left(scripted, publisher):
    server = scripted(lambda _: time.sleep(0.05))
    node = publisher(OPKILN_REMOTE=server.url)
    killed_job = "import opkiln, os; opkiln.load_op('answer.cpp'); os._exit(0)"
    write_op(node, 1)
    node.python(killed_job)
    assert node.opkiln("daemon", "stop").stderr == "" and counts(node, "uploads") == (1,)

    server.script = lambda request: request.command == "PUT" and server.stopping.wait()
    write_op(node, 2)
    node.python(killed_job, OPKILN_REMOTE_TIMEOUT=0.3)
    assert "1 of this machine's uploads" in node.opkiln("daemon", "stop").stderr
    server.script = lambda _: None
    load(node, 2)
    wait_until(lambda: counts(node, "uploads", "queued_uploads") == (2, 0))


def test_many_hits_of_a_large_object_take_little_memory(node):
    node.write("table.c", "char table[20 << 20] = {1};")
    command = [COMMAND, "cc", "gcc", "-c", "table.c", "-o"]
    node.run(*command, "built.o")
    node.stop()
    jobs = [node.start(*command, f"{n}.o") for n in range(32)]
    assert [job.communicate() for job in jobs] == [("", "")] * 32
    assert counts(node, "compiles", "local_hits") == (1, 32) and daemon_peak(node) < 64 << 20
    built = node.folder / "built.o"
    for n in range(32):
        copy = node.folder / f"{n}.o"
        assert (copy.read_bytes(), copy.stat().st_mode) == (
            built.read_bytes(),
            built.stat().st_mode,
        )
        copy.unlink()
