"""What an install builds for: an environment as it will be afterwards, its torch, and some GPUs."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

from opkiln import _native
from opkiln._packages.installed import Distribution, distributions
from opkiln._packages.request import Request
from opkiln._system import gpus
from opkiln._system.environment import Environment
from opkiln._system.installer import INSIDE_INSTALL, Installer
from opkiln._system.locks import try_lock
from opkiln._system.torch_build import TorchBuild, find_torch

SCRIPTS = Path(os.path.abspath(__file__)).with_name("scripts")
_WORK_PREFIX = "opkiln-work-"


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """Also removes those of commands that were killed, which may hold gigabytes."""
    for owner in Path(tempfile.gettempdir()).glob(f"{_WORK_PREFIX}*/owner"):
        with contextlib.suppress(OSError), owner.open("r+") as file:
            if owner.stat().st_uid == os.getuid() and try_lock(file.fileno()):
                shutil.rmtree(owner.parent)
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix=_WORK_PREFIX)))
    try:
        with (folder / "starting").open("w") as lock:
            try_lock(lock.fileno())
            (folder / "starting").rename(folder / "owner")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _torch_spelling(targets: Sequence[str]) -> str:
    def spell(target: str) -> str:
        kind, _, name = target.partition("_")
        digits = name.rstrip("af")
        return f"{digits[:-1]}.{digits[-1]}{name[len(digits) :]}{'+PTX' * (kind == 'compute')}"

    spelled = list(map(spell, targets))
    return ";".join(each for each in spelled if f"{each}+PTX" not in spelled)


class Target:
    def __init__(
        self, environment: Environment, installer: Installer, request: Request, work: Path
    ) -> None:
        self.environment = environment
        self.installer = installer
        self.request = request
        self.work = work
        # Of the user, and then of a recipe that is replayed.
        self.variables = {**os.environ, INSIDE_INSTALL: "1"}
        self.is_lazy: bool | None = None  # None where only a whole wheel will do.
        self.installer_options: list[str] = []
        self._lent: list[str] = []
        self._unpack_incoming: Callable[[], Path] | None = None
        self._hides_installed_torch = False
        listed = request.last("--arch") or os.environ.get("TORCH_CUDA_ARCH_LIST")
        self._listed_gpus = None if listed in (None, "", "native") else str(listed)
        if request.last("--arch") and self._listed_gpus:
            self.build_for(_native.parse_targets(self._listed_gpus))

    @functools.cached_property
    def is_verbose(self) -> bool:
        return self.request.has("--verbose") or bool(_native.switches()["verbose"])

    def new_folder(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self.work))

    def write_list(self, lines: Iterable[str]) -> str:
        """A file of requirements or constraints."""
        path = self.new_folder("list") / "requirements.txt"
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return str(path)

    def source_options(self) -> list[str]:
        lines = self.request.index_lines
        return [*self.request.source_options(), *(["-r", self.write_list(lines)] if lines else [])]

    @functools.cached_property
    def visible_gpus(self) -> list[str]:
        return sorted(set(gpus.visible_gpus()))

    @functools.cached_property
    def gpus(self) -> list[str]:
        """Empty if nothing says which they are. Every target that a package names is then built."""
        return _native.parse_targets(self._listed_gpus) if self._listed_gpus else self.visible_gpus

    def build_for(self, targets: Sequence[str]) -> None:
        self.gpus = sorted(set(targets))
        self.variables["TORCH_CUDA_ARCH_LIST"] = _torch_spelling(self.gpus)

    def installed(self) -> dict[str, Distribution]:
        return distributions(self.environment.paths)

    def expect_another_torch(self) -> None:
        """Until the request is resolved, nothing is built for the one that is installed."""
        self._hides_installed_torch = True

    def expect(self, unpack_incoming: Callable[[], Path]) -> None:
        """The request is resolved. Its wheels are unpacked once a build or a check needs them."""
        self._lent, self._unpack_incoming = [], unpack_incoming
        self._hides_installed_torch = False

    def lend(self, folder: Path) -> None:
        """Later builds and checks see these packages ahead of the environment's."""
        (folder / ".opkiln-temporary").touch()
        self._lent.insert(0, str(folder))

    def lent(self) -> list[str]:
        if unpack := self._unpack_incoming:
            self._unpack_incoming, earlier, self._lent = None, self._lent, []
            self.lend(unpack())
            self._lent[:0] = earlier
        return list(self._lent)

    def paths(self) -> list[str]:
        return [*self.lent(), *self.environment.paths]

    def torch(self) -> TorchBuild | None:
        paths = self.lent() if self._hides_installed_torch else self.paths()
        if (found := find_torch(paths)) is None and (package := distributions(paths).get("torch")):
            # It does not describe its build. Its releases must still not share wheels.
            return TorchBuild(package.site / "torch", package.version, None, "")
        return found

    def python_variables(self, paths: Sequence[str]) -> dict[str, Any]:
        """Under which the environment's Python imports from `paths` first."""
        search = [*paths, self.variables.get("PYTHONPATH", "")]
        return {**self.variables, "PYTHONPATH": os.pathsep.join(filter(None, search))}
