"""What `doctor` and `explain` say of a lazy package."""

from __future__ import annotations

import contextlib
import os

from opkiln import _native
from opkiln._packages.lazy.folder import LazyFolder, background_jobs


def _background_state(lazy: LazyFolder) -> str:
    if process := lazy.background_process():
        return f"runs as {process}"
    if not os.access(lazy.built if lazy.built.exists() else lazy.path, os.W_OK):
        return f"cannot run, since you may not write to {lazy.path}"
    if background_jobs() or not lazy.remaining():
        return "starts with the next import"
    limit = "OPKILN_LAZY_JOBS" if os.environ.get("OPKILN_LAZY_JOBS") else "MAX_JOBS"
    return f"is turned off by {'OPKILN_NO_COMPILE' if _native.switches()['no_compile'] else limit}"


def summary(lazy: LazyFolder) -> str:
    return (
        f"was installed with --lazy, and {len(lazy.remaining())} of its {len(lazy.files)} deferred"
        f" files remain. Its background build {_background_state(lazy)}"
    )


def problems(lazy: LazyFolder) -> list[str]:
    if fault := lazy.environment_fault():
        return [f"{lazy.name} {fault}.\nRun `opkiln repair {lazy.name}`."]
    failures = list(filter(None, map(lazy.failure, lazy.files)))
    with contextlib.suppress(OSError):
        stopped = (lazy.built / "background.failed").read_text("utf-8", "replace")
        failures.append(f"The background build of {lazy.name} has stopped: {stopped}")
    return [f"{each}\n`opkiln install {lazy.name}` tries it again." for each in failures]
