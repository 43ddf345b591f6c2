"""What `doctor` and `explain` say of a lazy package."""

from __future__ import annotations

import contextlib

from opkiln._packages.lazy.folder import LazyFolder


def summary(lazy: LazyFolder) -> str:
    process = lazy.background_process()
    state = f"runs as {process}" if process else "starts with the next import"
    return (
        f"was installed with --lazy, and {len(lazy.remaining())} of its {len(lazy.files)} deferred"
        f" files remain. Its background build {state}"
    )


def problems(lazy: LazyFolder) -> list[str]:
    if fault := lazy.torch_fault():
        return [f"{lazy.name} {fault}.\nRun `opkiln repair {lazy.name}`."]
    failures = list(filter(None, map(lazy.failure, lazy.files)))
    with contextlib.suppress(OSError):
        stopped = (lazy.built / "background.failed").read_text("utf-8", "replace")
        failures.append(f"The background build of {lazy.name} has stopped: {stopped}")
    return [f"{each}\n`opkiln install {lazy.name}` tries it again." for each in failures]
