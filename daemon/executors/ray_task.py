"""What runs on a Ray worker. It travels with the task, so the worker need not have this file."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
from typing import IO, Any, NamedTuple

import ray


class Worker(NamedTuple):
    node: str
    label: str


class StartLog:
    """An actor, since Ray tells a driver neither when a task starts nor where it was lost."""

    def __init__(self) -> None:
        self._starts: queue.SimpleQueue[tuple[int, Worker]] = queue.SimpleQueue()

    def add(self, number: int, worker: Worker) -> None:
        self._starts.put((number, worker))

    def take(self) -> tuple[int, Worker]:
        return self._starts.get()


def compile_on_worker(
    log: Any, number: int, identity: str, senders_command: str, request: bytes
) -> tuple[Worker, bytes | None]:
    """The reply is None if no opkiln here has the sender's `identity`."""
    node = ray.get_runtime_context().get_node_id()
    worker = Worker(node, f"{socket.gethostname()} ({node[:8]})")
    log.add.remote(number, worker)  # To wait for it would lend our cores to another task.
    with tempfile.TemporaryFile() as stdin:
        stdin.write(request)
        for command in _opkiln_commands(senders_command):
            stdin.seek(0)
            with contextlib.suppress(OSError):  # It is not there, or is for another CPU.
                status, reply = _run([command, "_executor", "ray", identity], stdin)
                if status <= 0:
                    return worker, reply
    return worker, None


def _opkiln_commands(senders: str) -> list[str]:
    package = importlib.machinery.PathFinder.find_spec("opkiln")
    folders = (package.submodule_search_locations or []) if package else []
    own = [os.path.join(folder, "bin", "opkiln") for folder in folders]
    return [*own, senders, *filter(None, [shutil.which("opkiln")])]


def _run(command: list[str], stdin: IO[bytes]) -> tuple[int, bytes]:
    """opkiln stops its compiler once its stdout is closed, even by this process's death."""
    python = {"_OPKILN_PREFIX": sys.prefix, "_OPKILN_PACKAGE_DIRS": ":".join(sys.path)}
    with subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, env={**os.environ, **python}, cwd="/"
    ) as process:
        while True:
            # Ray's cancellation does not interrupt a system call.
            with contextlib.suppress(subprocess.TimeoutExpired):
                reply, _ = process.communicate(timeout=0.2)
                return process.returncode, reply
