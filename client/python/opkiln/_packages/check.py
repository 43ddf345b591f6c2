"""Whether a wheel's libraries load with the target's torch, and have code for its GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, Mapping, Sequence

from opkiln._packages.diagnosis import diagnose
from opkiln._packages.fit import gpu_fault, needs_torch, runs_on
from opkiln._packages.installed import distributions, fields, requirement_name
from opkiln._packages.library import Library
from opkiln._packages.source import Source
from opkiln._packages.target import SCRIPTS, Target
from opkiln._system import gpus, processes
from opkiln._system.messages import UserError, say

_DRIVER_IS_MISSING = ("libcuda.so.1: cannot open", "libnvidia-ml.so.1: cannot open")


class MissingCudaPartError(UserError):
    pass


def _module_of(library: Path) -> tuple[str, Path]:
    """Its name, and the folder that it is imported from."""
    parts, folder = [library.name.partition(".")[0]], library.parent
    while (folder / "__init__.py").exists():
        parts, folder = [folder.name, *parts], folder.parent
    return ".".join(parts), folder


def _own_dependencies(library: Library, libraries: Sequence[Library]) -> list[str]:
    """In an order in which they load. Whoever loads a plain library may load these first."""
    by_name, found = {each.name: each for each in libraries}, []

    def visit(user: Library) -> None:
        for name in user.needed:
            if needed := by_name.pop(name, None):
                visit(needed)
                found.append(needed.path)

    if not any(symbol.startswith("PyInit_") for symbol in library.symbols(defined=True)):
        visit(library)
    return found


class Checker(contextlib.ExitStack):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._loaders: dict[Path | None, subprocess.Popen[str]] = {}

    def _loader(self, with_torch: bool) -> subprocess.Popen[str]:
        torch = self._target.torch() if with_torch else None
        if (key := torch and torch.folder) not in self._loaders:
            script = [self._target.environment.python, str(SCRIPTS / "loading.py")]
            self._loaders[key] = self.enter_context(
                processes.child(
                    [*script, *(["torch"] if torch else [])],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self.enter_context((self._target.work / "loading.log").open("a")),
                    env=self._target.python_variables(self._target.lent()),
                    cwd="/",
                    text=True,
                    start_new_session=True,
                )
            )
        return self._loaders[key]

    def warm_up(self, with_torch: bool) -> None:
        """Importing torch takes seconds, in which a wheel can be fetched and unpacked."""
        if with_torch:
            self._loader(with_torch)

    def _beside_it(self, library: Library, top: str) -> list[str]:
        """What it will find through its run path once it is installed, in other packages."""
        folders = [os.path.relpath(folder, top) for folder in library.run_path]
        places = [os.path.join(path, each) for path in self._target.paths() for each in folders]
        found = []
        for name in library.needed:
            if not any(os.path.exists(os.path.join(each, name)) for each in library.run_path):
                paths = (os.path.join(place, name) for place in places)
                found += [path for path in paths if os.path.exists(path)][:1]
        return found

    def _try(
        self, library: Library, with_torch: bool, folders: Sequence[str], first: Sequence[str]
    ) -> str | None:
        module, top = _module_of(Path(library.path))
        paths = [*folders, str(top), *self._target.lent()]
        job = {"file": library.path, "module": module, "paths": paths}
        loader: Any = self._loader(with_torch)
        with contextlib.suppress(BrokenPipeError):
            needed = [*self._beside_it(library, folders[0]), *first]
            print(json.dumps({**job, "needed": needed}), file=loader.stdin, flush=True)
        if answer := loader.stdout.readline():
            return str(fault) if (fault := json.loads(answer)) else None
        output = (self._target.work / "loading.log").read_text("utf-8", "replace")
        raise UserError(f"torch cannot be imported, so nothing can be tried:\n{diagnose(output)}")

    def load_fault(
        self, library: Library, folders: Sequence[str], first: Sequence[str] = ()
    ) -> str | None:
        fault = self._try(library, needs_torch(library), folders, first)
        # torch loads CUDA's libraries, and others may count on that.
        is_retried = fault and not needs_torch(library) and self._target.torch()
        return self._try(library, True, folders, first) if is_retried else fault

    def _loaded_earlier_in_use(self, fault: str, folders: Sequence[str]) -> str | None:
        """The driver, or a library of a required package that is loaded globally and not linked."""
        if any(text in fault for text in _DRIVER_IS_MISSING):
            return "NVIDIA's driver"
        if (symbol := re.search(r"undefined symbol: (\w+)", fault)) is None:
            return None
        installed = distributions(self._target.paths())
        own = "".join(it.metadata for it in distributions(folders).values())
        for name in map(requirement_name, fields(own, "Requires-Dist")):
            if name in installed and name != "torch":
                for other in installed[name].libraries(self._target.environment.abi):
                    if not needs_torch(other) and symbol[1] in other.symbols(defined=True):
                        return f"{other.name} of {name} to be loaded first"
        return None

    def require_loading(self, libraries: Sequence[Library], folders: Sequence[str]) -> None:
        for library in libraries:
            fault = self.load_fault(library, folders)
            if fault and any(f"{each.name}: cannot open" in fault for each in libraries):
                fault = self.load_fault(library, folders, _own_dependencies(library, libraries))
            if not fault:
                say(f"{library.name} loads")
            elif lacking := self._loaded_earlier_in_use(fault, folders):
                say(f"{library.name} needs {lacking}, so it was not tried here")
            else:
                reason = fault.replace(f"{os.path.dirname(library.path)}/", "")
                raise UserError(f"{library.name} does not load:\n{reason}")

    def require_cuda_part(
        self, source: Source, variables: Mapping[str, str], libraries: Sequence[Library]
    ) -> None:
        is_wanted = variables.get("FORCE_CUDA") == "1" and variables.get("FORCE_ONLY_CPU") != "1"
        has_one = "CUDAExtension" in source.setup_py and source.has_files(".cu")
        if is_wanted and has_one and not any(each.has_device_code for each in libraries):
            raise MissingCudaPartError(
                f"{source.name} left out its CUDA part. Its setup.py may ask for a GPU or for a"
                " variable: see its instructions. To accept it as it is, set FORCE_CUDA=0."
            )

    def require_gpu_code(
        self, name: str, libraries: Sequence[Library], wanted: Sequence[str]
    ) -> None:
        has_code = any(each.has_device_code for each in libraries)
        if has_code and (fault := gpu_fault(libraries, wanted)):
            raise UserError(f"{name} {fault}. Its setup.py decides that: see its instructions.")

    def require_other_gpus(self, name: str, libraries: Sequence[Library], is_kept: bool) -> None:
        """For a package that has fitted itself to the first GPU, whose code may run on no other."""
        target = self._target
        code, shown = {it for each in libraries for it in each.targets()}, target.shown_gpus
        others = [gpu for gpu in target.gpus if gpus.capability(gpu) != shown[0]]
        lacking = [gpu for gpu in others if not runs_on(code, gpu)] if code else []
        self.require_gpu_code(name, libraries, [gpu for gpu in target.gpus if gpu not in others])
        fitted = f"{name} fits itself to one GPU, here {gpus.torch_spelling([f'sm_{shown[0]}'])}"
        if any(is_kept or gpus.capability(gpu) in shown for gpu in lacking):
            raise UserError(
                f"{fitted}, and that code does not run on {gpus.torch_spelling(lacking)}. Build it"
                " for one at a time with --arch, or list them as its instructions say."
            )
        if code and others:
            rest = (
                f"does not run on {gpus.torch_spelling(lacking)}" if lacking else "runs on the rest"
            )
            say(f"{fitted}. That code {rest}")
