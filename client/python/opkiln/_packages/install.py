"""`opkiln install` and `opkiln repair`."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Iterator, Sequence

from opkiln._packages import InstallError, backend, build_tools
from opkiln._packages.checks import check_built
from opkiln._packages.diagnosis import diagnose
from opkiln._packages.fit import misfits
from opkiln._packages.installed import normal_name, read_package
from opkiln._packages.progress import Progress
from opkiln._packages.undo import Snapshot, undone_on_failure
from opkiln._system.torch_build import find_torch
from opkiln._toolkit import commands, wheels
from opkiln._toolkit.folder import say


def _prepare_environment(work: Path) -> None:
    torch = find_torch()
    if torch is None:
        raise InstallError(f"{sys.executable} has no torch to build for. Install torch first.")
    if torch.cuda:
        os.environ.update(commands.ensure_for(torch))
        os.environ.setdefault("FORCE_CUDA", "1")  # Packages ask for a GPU otherwise.
        if not os.environ["_OPKILN_GPUS"]:
            say("no GPU is visible and TORCH_CUDA_ARCH_LIST is not set, so all targets are built")
    toolkits = commands.list_toolkits()["folder"] or str(work)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    usual = [*build_tools.USUAL, *(["tomli"] if sys.version_info < (3, 11) else [])]
    build_tools.provide(
        Path(toolkits), (name for name in usual if not build_tools.installed_version(name))
    )
    # In a project's own folder, setuptools would keep what it built for another torch.
    (work / "setup.cfg").write_text("[build_ext]\nforce = 1\n")
    os.environ.setdefault("DIST_EXTRA_CONFIG", str(work / "setup.cfg"))
    (work / "torch.txt").write_text(f"torch=={build_tools.installed_version('torch')}\n")
    (work / "journal").touch()
    os.environ.update({backend.VARIABLE: toolkits, "_OPKILN_JOURNAL": str(work / "journal")})


def _sites() -> list[Path]:
    paths = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    paths += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return list(dict.fromkeys(Path(path).resolve() for path in paths))


class _Installation:
    def __init__(self, work: Path, snapshot: Snapshot, users_environment: dict[str, str]) -> None:
        self._users_environment = users_environment
        self._work = work
        self._snapshot = snapshot
        self._progress = Progress(work / "journal")

    def run_installer(self, arguments: Sequence[str]) -> str:
        """Returns its output. Its cache of wheels does not tell one torch from another."""
        options = ["--no-build-isolation", "--no-cache-dir", "-c", str(self._work / "torch.txt")]
        command = [str(commands.COMMAND), "run", "--", *wheels.installer(), *options, *arguments]
        descriptor, log = tempfile.mkstemp(".log", "opkiln-install-")
        with open(descriptor, "wb") as output, _ending_with_us(command, output.fileno()) as process:
            while process.poll() is None:
                self._progress.update()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
        self._progress.finish()
        text = Path(log).read_text("utf-8", "replace")
        if process.returncode != 0:
            raise InstallError(
                f"the install failed:\n{diagnose(text)}\nIts whole output is in {log}"
            )
        os.unlink(log)
        return text

    def rebuild(self, name: str) -> None:
        source = read_package(metadata.distribution(name)).source
        self.run_installer(["--force-reinstall", "--no-deps", *source])

    def rebuild_misfits(self, named: set[str]) -> None:
        """A wheel from the index, or one that was here already, may be for another torch."""
        built = {each.name for each in self._snapshot.added() if each.was_built_here}
        present = {name for name in named if build_tools.installed_version(name)}
        suspects = (present | {each.name for each in self._snapshot.added()}) - built
        for name, fault in misfits(suspects).items() if suspects else ():
            say(f"{name} {fault}. Building it from its source")
            self.rebuild(name)

    def finish(self, output: str = "") -> None:
        added = self._snapshot.added()
        check_built(added, self._progress.with_cuda_part, self._users_environment)
        versions = ", ".join(f"{each.name} {each.distribution.version}" for each in added)
        print(f"Installed {versions}" if added else "\n".join(output.splitlines()[-5:]))


@contextlib.contextmanager
def _ending_with_us(command: list[str], output: int) -> Iterator[subprocess.Popen[bytes]]:
    """The installer must have ended before its work is undone."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            process.wait()


@contextlib.contextmanager
def _installation() -> Iterator[_Installation]:
    users_environment = dict(os.environ)
    try:
        with tempfile.TemporaryDirectory(prefix="opkiln-install-") as work:
            _prepare_environment(Path(work))
            with undone_on_failure(_sites()) as snapshot:
                yield _Installation(Path(work), snapshot, users_environment)
    finally:
        os.environ.clear()
        os.environ.update(users_environment)


def install(arguments: list[str]) -> None:
    words = (re.match(r"\w[\w.-]*", word) for word in arguments)
    with _installation() as installation:
        output = installation.run_installer(arguments)
        if "--dry-run" not in arguments:
            installation.rebuild_misfits({normal_name(word[0]) for word in words if word})
        installation.finish(output)


def repair(names: list[str]) -> None:
    if not names:
        print("No installed package needs repair.")
    for name in names:
        if not build_tools.installed_version(name) or normal_name(name) == "torch":
            cause = "is what others are built for" if name == "torch" else "is not installed"
            raise InstallError(f"{name} {cause}. `opkiln doctor` lists what can be repaired.")
    for name in names:
        say(f"rebuilding {name}")
        with _installation() as installation:
            installation.rebuild(name)
            installation.finish()
