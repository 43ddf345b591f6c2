"""Makes a JIT's ninja notice a source or header that was replaced by one with an older time.

Reinstalling a wheel does that, and ninja would keep the stale objects without asking the launcher.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
from pathlib import Path
from typing import Any, Callable

from opkiln._system.digests import digest_of

_DIGESTS = ".opkiln-inputs-v1"


def _inputs(folder: Path, ninja_file: Any) -> set[str]:
    listed = subprocess.run(
        ["ninja", "-f", ninja_file, "-t", "deps"], cwd=folder, capture_output=True, check=True
    )
    return {os.fsdecode(it[4:]) for it in listed.stdout.splitlines() if it.startswith(b"    ")}


def _stored_digests(file: Path) -> dict[str, str | None]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError:
        return {"": "unknown"}


def _build(folder: Path, ninja_file: Any, run_ninja: Callable[[], Any]) -> Any:
    file = folder / _DIGESTS
    stored = _stored_digests(file)
    digests = {path: digest_of(folder / path) for path in stored}
    if digests != stored:
        file.write_text("")  # Until a build ends, its objects may be of either version.
        (folder / ".ninja_log").unlink(missing_ok=True)  # So ninja runs every command again.
    result = run_ninja()
    inputs = _inputs(folder, ninja_file)
    digests = {it: digests.get(it) or digest_of(folder / it) for it in inputs}
    if digests != _stored_digests(file):
        file.write_text(json.dumps(digests))
    return result


def patch_flashinfer(module: Any) -> None:
    theirs = module.run_ninja

    @functools.wraps(theirs)
    def run_ninja(workdir: Path, ninja_file: Path, *arguments: Any, **options: Any) -> Any:
        build = functools.partial(theirs, workdir, ninja_file, *arguments, **options)
        return _build(workdir, ninja_file.resolve(), build)

    module.run_ninja = run_ninja


def patch_tvm_ffi(module: Any) -> None:
    theirs = module.build_ninja

    @functools.wraps(theirs)
    def build_ninja(build_dir: str, *arguments: Any, **options: Any) -> Any:
        build = functools.partial(theirs, build_dir, *arguments, **options)
        return _build(Path(build_dir), "build.ninja", build)

    module.build_ninja = build_ninja
