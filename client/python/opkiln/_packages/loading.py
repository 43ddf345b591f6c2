"""Tries native libraries, each in a process of its own, since it may crash."""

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

_SECONDS_PER_LIBRARY = 60


def import_file(name: str, file: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fault_in_child(attempt: Callable[[], object]) -> str | None:
    """Why `attempt` fails, once torch is imported."""
    importlib.import_module("torch")  # Once, for all children.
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


def _fault_of(module: str, file: str) -> str | None:
    def load() -> None:
        if hasattr(ctypes.CDLL(file), f"PyInit_{module.rpartition('.')[2]}"):
            import_file(module, file)

    def load_after_its_package() -> None:
        # Which may load what the library needs, or the library itself.
        with contextlib.suppress(Exception):
            importlib.import_module(module.partition(".")[0])
        if module not in sys.modules:
            load()

    return fault_in_child(load) and fault_in_child(load_after_its_package)


if __name__ == "__main__":
    # Takes each file's module name, and its last line of output gives each file's fault.
    faults = {file: _fault_of(module, file) for file, module in json.load(sys.stdin).items()}
    print(f"\n{json.dumps(faults)}", flush=True)
    os._exit(0)
