"""Tries native libraries, each in a process of its own, since it may crash.

As a script it answers each line of JSON that it reads. With `torch` as its argument, it imports
that first, while the libraries are still on their way.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import json
import os
import signal
import sys
from typing import Any, Callable

_SECONDS_PER_LIBRARY = 120


def import_file(name: str, file: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fault_in_child(attempt: Callable[[], object]) -> str | None:
    """Why `attempt` fails."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        signal.alarm(_SECONDS_PER_LIBRARY)
        try:
            attempt()
        except BaseException as error:
            os.write(writer, f"{type(error).__name__}: {error}".encode(errors="replace"))
        os._exit(0)
    os.close(writer)
    with open(reader, encoding="utf-8") as pipe:
        message = pipe.read()
    status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        ending = signal.Signals(os.WTERMSIG(status))
        return "it hangs" if ending == signal.SIGALRM else f"it crashes with {ending.name}"
    return message or (f"it exits with status {os.WEXITSTATUS(status)}" if status else None)


def _fault_of(file: str, module: str, paths: list[str], needed: list[str]) -> str | None:
    def load() -> None:
        sys.path[:0] = paths
        for library in needed:
            ctypes.CDLL(library)
        if hasattr(ctypes.CDLL(file), f"PyInit_{module.rpartition('.')[2]}"):
            import_file(module, file)

    def load_after_its_package() -> None:
        # Which may load what the library needs, or the library itself.
        sys.path[:0] = paths
        with contextlib.suppress(Exception):
            importlib.import_module(module.partition(".")[0])
        if getattr(sys.modules.get(module), "__file__", None) != file:
            load()

    return fault_in_child(load) and fault_in_child(load_after_its_package)


if __name__ == "__main__":
    # What is imported may print.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    for line in sys.stdin:
        print(json.dumps(_fault_of(**json.loads(line))), file=answers, flush=True)
    os._exit(0)
