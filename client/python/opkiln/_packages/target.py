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


def _link_nvidias_wheels(incoming: Path, sites: Sequence[str]) -> None:
    """A new torch may keep some of the last one's, and builds look for them beside torch."""
    kept = [it for site in sites for it in Path(site).glob("nvidia/*/include")]
    for headers in kept if (incoming / "torch").is_dir() else ():
        (incoming / "nvidia").mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (incoming / "nvidia" / headers.parent.name).symlink_to(headers.parent)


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
        self._gpu_list = str(listed) if gpus.is_list(listed) else ""
        self._chosen_gpus: list[str] | None = None
        if request.last("--arch") and self._gpu_list:
            self.build_for(_native.parse_targets(self._gpu_list))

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
    def _cards(self) -> list[str]:
        try:
            return gpus.visible_gpus()
        except _native.Error:
            if not self.has_listed_gpus:  # A build for listed GPUs needs no driver.
                raise
            return []

    @property
    def cards(self) -> list[int]:
        """The capability of each GPU of this machine, in CUDA's order."""
        return list(map(gpus.capability, self._cards))

    @property
    def visible_gpus(self) -> list[str]:
        return sorted(set(self._cards))

    @property
    def has_listed_gpus(self) -> bool:
        return bool(self._chosen_gpus or self._gpu_list)

    def _named_gpus(self) -> list[str]:
        if self._chosen_gpus is not None:
            return self._chosen_gpus
        return _native.parse_targets(self._gpu_list) if self._gpu_list else self.visible_gpus

    def gpus_too_old_for_torch(self) -> list[str]:
        """Images list every GPU that there once was. If that is all of them, nvcc will say so."""
        named = self._named_gpus()
        torch = self.torch() if any(gpus.capability(it) < 75 for it in named) else None
        major = int(torch.cuda.partition(".")[0]) if torch and torch.cuda else 0
        oldest = 75 if major >= 13 else {12: 50, 11: 35}.get(major, 0)
        too_old = [gpu for gpu in named if gpus.capability(gpu) < oldest]
        return [] if too_old == named else too_old

    @property
    def gpus(self) -> list[str]:
        """Empty if nothing says which they are. Every target that a package names is then built."""
        too_old = self.gpus_too_old_for_torch()
        return [gpu for gpu in self._named_gpus() if gpu not in too_old]

    @property
    def shown_gpus(self) -> list[int]:
        """The capabilities that a build finds when it asks for GPUs.

        The oldest is first, since code for that can be made to run on the others. But an image's
        TORCH_CUDA_ARCH_LIST says less about the user's GPU than a card that is on that list.
        """
        wanted, cards = set(map(gpus.capability, self.gpus)), set(self.cards)
        is_chosen = self._chosen_gpus is not None
        are_real = cards == wanted or (cards and cards < wanted and not is_chosen)
        return self.cards if are_real else sorted(wanted)

    def build_for(self, targets: Sequence[str]) -> None:
        self._chosen_gpus = sorted(set(targets), key=lambda gpu: (gpus.capability(gpu), gpu))
        self.variables["TORCH_CUDA_ARCH_LIST"] = gpus.torch_spelling(self._chosen_gpus)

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
            self.lend(incoming := unpack())
            _link_nvidias_wheels(incoming, self.environment.paths)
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
