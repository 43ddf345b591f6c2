"""A real install shows its build on a terminal, keeps its log, and can draw it afterwards."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import struct
import subprocess
import termios
from importlib import metadata

import pytest
from support.installs import wheels
from support.node import wait_until
from support.pages import unnamed
from support.small_installs import UV

# Stays at work on each of the files until the gate is there. One that slept would give up its core.
GATED_COMPILER = """
case "$*" in *" -c "*gated*) while [ ! -e {gate} ]; do sleep 0.02; done;; esac
exec gcc "$@"
"""
SETUP = """
import torch
from setuptools import Extension, setup

headers = [torch.__path__[0] + "/include"]
extensions = [
    Extension("scan.one", ["gated_a.c", "gated [bold]b.c"], include_dirs={headers}),
    Extension("scan.two", ["gated_c.c"]),
]
setup(name="scan", version="1.0", packages=["scan"], ext_modules=extensions[:{count}])
"""


class Terminal:
    """Runs a command in the venv with a terminal for its output."""

    def __init__(self, venv, *command, cwd=None, **variables):
        self._reader, writer = os.openpty()
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        os.set_blocking(self._reader, False)
        variables = {**venv.env, "TERM": "xterm", "COLUMNS": None, "LINES": None, **variables}
        self.process = subprocess.Popen(
            command,
            cwd=cwd or venv.folder,
            env={name: str(value) for name, value in variables.items() if value is not None},
            stdin=writer,
            stdout=writer,
            stderr=writer,
        )
        os.close(writer)
        self._written = b""

    def text(self):
        with contextlib.suppress(OSError):
            while piece := os.read(self._reader, 1 << 16):
                self._written += piece
        return re.sub(r"\x1b\[[\d;?]*\w", "", self._written.decode(errors="replace"))

    def await_text(self, pattern):
        wait_until(lambda: re.search(pattern, self.text()) or self.process.poll() is not None, 300)
        assert re.search(pattern, self.text()), self.text()

    def await_end(self):
        wait_until(lambda: self.text() and self.process.poll() is not None, 300)
        return self.process.returncode

    def close(self):
        self.process.kill(), self.process.wait()
        os.close(self._reader)


@pytest.fixture
def watched(make_venv, index, tmp_path):
    """A venv with rich, whose compiler is gated."""
    venv = make_venv()
    (venv.folder / "own/rich").symlink_to(metadata.distribution("rich").locate_file("rich"))
    venv.gate = tmp_path / "gate"
    venv.env["CC"] = venv.script("bin/gated-gcc", GATED_COMPILER.format(gate=venv.gate))
    for wheel in wheels().glob("setuptools-*"):
        index.offer("setuptools", shutil.copy(wheel, index.folder))
    with contextlib.ExitStack() as stack:

        def on_terminal(*arguments, before=(), **options):
            command = [*before, venv.interpreter, "-m", "opkiln", *arguments]
            return stack.enter_context(contextlib.closing(Terminal(venv, *command, **options)))

        venv.on_terminal = on_terminal
        yield venv


def offer(index, headers="[]", count=2):
    names = ["gated_a.c", "gated [bold]b.c", "gated_c.c"]
    files = {name: f"int f{number}(void) {{ return 0; }}\n" for number, name in enumerate(names)}
    files["setup.py"], files["scan/__init__.py"] = SETUP.format(headers=headers, count=count), ""
    files["pyproject.toml"] = '[build-system]\nrequires = ["setuptools"]\n'
    index.sdist("scan", files=files)


def test_uv_sync_shows_all_extensions_from_the_start_and_the_build_can_be_drawn(watched, index):
    offer(index)
    about = '[project]\nname = "work"\nversion = "1"\ndependencies = ["scan", "torch==1.0"]\n'
    options = {"cwd": watched.write("work/pyproject.toml", about).parent, "VIRTUAL_ENV": None}
    terminal = watched.on_terminal(
        "run", "--", UV, "sync", UV_PYTHON=watched.interpreter, **options
    )
    terminal.await_text(r"scan has 3 C or C\+\+ files")
    terminal.await_text(
        r"0 of 3 files done.*\n.*\n  gated.*\.c +\d+ s.*\n  waiting: 2 for the build"
    )
    terminal.await_text("the compilers hold")
    watched.gate.touch()
    assert terminal.await_end() == 0, terminal.text()
    assert set(re.findall(r"of (\d+) files", terminal.text())) == {"3"}
    assert "Files: 3 compiled here." in terminal.text()

    said = watched.own("explain", "scan", "--timeline", "page.html").stdout
    with open(re.search(r"Its log is (.*)", said)[1]) as log:
        assert "-c gated_c.c" in log.read()
    page = (watched.folder / "page.html").read_text()
    assert page.count('<i class="host" style') == 3 and "Their memory" in page
    assert not re.search(r"src=|href=|url\(|@import|<script", page)


def test_a_wait_for_memory_is_named_and_an_interrupted_build_is_kept(watched, index):
    offer(index, headers="headers", count=1)
    limit = watched.write("memory.max", str(3 << 30))  # Each file is expected to need 2 GB.
    small = [
        "bwrap",
        "--die-with-parent",
        "--unshare-pid",
        "--dev-bind",
        "/",
        "/",
        "--proc",
        "/proc",
    ]
    small += ["--tmpfs", "/sys/fs/cgroup", "--ro-bind", limit, "/sys/fs/cgroup/memory.max"]
    # bwrap would not pass a signal on.
    stop = watched.folder / "stop"
    small += ["sh", "-c", f'(until [ -e {stop} ]; do sleep 0.1; done; kill $$) & exec "$@"', "sh"]
    terminal = watched.on_terminal("install", "scan", before=small, MAX_JOBS="2")
    terminal.await_text("waiting: 1 for memory")
    stop.touch()
    assert terminal.await_end() == 128 + signal.SIGINT
    said = watched.own("explain", "scan", "--timeline", "page.html").stdout
    assert "was interrupted after" in said
    assert '<i class="memory" style' in (watched.folder / "page.html").read_text()


def test_hits_are_told_apart_and_a_terminal_needs_no_rich(make_venv, index, node, tmp_path):
    node.opkiln("keygen", tmp_path / "team")
    (tmp_path / "remote").mkdir()
    team = {
        "OPKILN_REMOTE": f"file://{tmp_path}/remote",
        "OPKILN_TRUSTED_KEYS": tmp_path / "team.pub",
    }
    project = index.project("scan")
    make_venv().own("install", project, OPKILN_SIGNING_KEY=tmp_path / "team.key", **team)
    venv = make_venv()
    assert "no build of scan" in venv.own("explain", "scan", "--timeline=x", status=1).stderr
    command = venv.interpreter, "-m", "opkiln", "install", project
    with contextlib.closing(Terminal(venv, *command, **team)) as terminal:
        assert terminal.await_end() == 0
        assert "Files: 1 from the remote cache." in terminal.text()
    venv.own("install", "--reinstall-package", "scan", project)
    assert "its wheel came from the local cache" in venv.own("explain", "scan", status=1).stdout
    venv.own("explain", "scan", "--timeline=page.html")
    assert "<td>from the remote cache" in (venv.folder / "page.html").read_text()


def test_the_manuals_timeline(make_venv, index, marked_samples):
    index.sdist("causal_conv1d")
    venv = make_venv()
    venv.own("install", next(index.folder.glob("*/causal*.tar.gz")))
    (command,) = unnamed(marked_samples)
    venv.own(*command.split()[1:])
    assert "<td>lib.c</td><td>compiled here" in (venv.folder / "build.html").read_text()
