"""Results that another compiler makes in this process, as records of the store."""

from __future__ import annotations

import json
import os
import sys
import time
import warnings
import weakref
from typing import Any, Callable, Iterable, Mapping, Sequence

from opkiln import _native
from opkiln._system.messages import say

_has_failed = False


def ask(request: Callable[..., Any], *arguments: Any) -> Any:
    """The daemon's answer, or None: a job must not fail for want of a cache."""
    global _has_failed
    try:
        return None if _has_failed else request(*arguments)
    except _native.Error as error:
        _has_failed = True
        warnings.warn(f"this job's JITs do without opkiln's cache: {error}", stacklevel=1)
        return None


def trace(text: str) -> None:
    if _native.switches()["verbose"]:
        say(text)


class JitRecord:
    """Some named files. After a miss, other processes wait until this is kept or dropped."""

    def __init__(
        self,
        kind: str,
        name: str,
        toolchain: str,
        key: Iterable[str | bytes],
        *,
        is_native: bool = False,
        named_key: Mapping[str, str] | None = None,
    ) -> None:
        self._build_lock = -1
        self._started = time.monotonic()
        self.digest = b""
        self._fields: dict[str, Any] = {
            "kind": kind.encode(),
            "name": os.fsencode(name),
            "target": b"",
            "toolchain": toolchain.encode(),
            "key": [os.fsencode(part) for part in key],
            "named_key": {
                os.fsencode(part): os.fsencode(text) for part, text in (named_key or {}).items()
            },
            "is_native": is_native,
            "is_withheld": False,
            "takes_lock": False,
            "known": b"",
            "files": {},
            "compile_ms": 0,
        }

    def find(self, known: bytes = b"", takes_lock: bool = True) -> dict[str, bytes] | None:
        """None for a miss, and no files if their digest is the `known` one."""
        # A failed compile's traceback may keep its record alive, and with it the lock.
        is_ours = any(other._fields == self._fields for other in list(_lock_holders.values()))
        fields = {**self._fields, "known": known, "takes_lock": takes_lock and not is_ours}
        self.digest, files, self._build_lock = ask(_native.find_files, fields) or (b"", {}, -1)
        self._started = time.monotonic()
        if self._build_lock >= 0 and fields["takes_lock"]:
            _lock_holders[id(self)] = self
        else:
            self.release_lock()
        return _by_name(files) if self.digest else None

    def keep(
        self, files: dict[str, bytes], target: str = "", *, is_withheld: bool = False
    ) -> dict[str, bytes]:
        """Returns the files that the store now has, which another process may have made first.

        Those that are withheld never leave this machine.
        """
        fields = {
            **self._fields,
            "target": target.encode(),
            "is_withheld": is_withheld,
            "files": {os.fsencode(name): data for name, data in files.items()},
            "compile_ms": round(1000 * (time.monotonic() - self._started)),
        }
        self.digest, earlier = ask(_native.keep_files, fields) or (b"", {})
        self.release_lock()
        return _by_name(earlier) or files

    def release_lock(self) -> None:
        lock, self._build_lock = self._build_lock, -1
        if lock >= 0:
            os.close(lock)
            _lock_holders.pop(id(self), None)

    __del__ = release_lock


def _by_name(files: dict[bytes, bytes]) -> dict[str, bytes]:
    return {os.path.basename(os.fsdecode(name)): data for name, data in files.items()}


def _leave_locks_to_parent() -> None:
    for record in list(_lock_holders.values()):
        record.release_lock()


_lock_holders: weakref.WeakValueDictionary[int, JitRecord] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_leave_locks_to_parent)


def shared_timings(
    kind: str,
    name: str,
    toolchain: str,
    key: list[str],
    candidates: Sequence[Any],
    measure: Callable[[], dict[Any, Any]],
) -> dict[Any, Any]:
    """Each candidate's timing on this model of GPU, as the first process to measure them had it."""
    driver = sys.modules["triton"].runtime.driver.active
    if not hasattr(driver, "get_device_interface"):
        return measure()
    gpu = driver.get_device_interface()
    model = gpu.get_device_name(driver.get_current_device())
    record = JitRecord(kind, name, toolchain, [model, *key])
    files = record.find(takes_lock=False)
    if files is None:
        # Measuring waits for the GPU, whose queue may wait for a rank that would wait for our lock.
        gpu.synchronize()
        files = record.find()
    if files is not None:
        return dict(zip(candidates, json.loads(files["timings.json"])))
    try:
        measured = measure()
        if all(candidate in measured for candidate in candidates):
            timings = [measured[candidate] for candidate in candidates]
            text = json.dumps(timings, default=lambda array: array.tolist())
            record.keep({"timings.json": text.encode()}, model)
        return measured
    finally:
        record.release_lock()
