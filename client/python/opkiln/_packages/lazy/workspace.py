"""Runs a lazy package's recorded commands, on a temporary copy of its sources and objects."""

from __future__ import annotations

import functools
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any, Mapping, Sequence

from opkiln._packages.diagnosis import diagnose
from opkiln._packages.fit import gpu_fault
from opkiln._packages.lazy.folder import INPUTS, DeferredFile, LazyFolder
from opkiln._packages.library import Library
from opkiln._system import BINARY, processes
from opkiln._system.messages import UserError
from opkiln._toolkit import commands

_LAUNCHED_COMPILER = re.compile(r"/.*/opkiln/launchers/\w+/(?:named|compilers)/([^/]+)$")
# A word may hold several options, as -Xcompiler=-O2,-I/include and NVCC_APPEND_FLAGS do.
_MACRO = r"(?<!\S)-D\S*"
_BEFORE_PATH = r'(?:^|[=,:"\s])(?:-[A-Za-z]+)?'
_AFTER_FOLDER = r'[/,:"\s]|$'


class Workspace:
    """With `is_rehearsal`, the packages that come with this one are not installed yet."""

    def __init__(self, lazy: LazyFolder, work: Path, is_rehearsal: bool = False) -> None:
        self.lazy, self.work, self._is_rehearsal = lazy, work, is_rehearsal
        folders = "|".join(sorted(map(re.escape, lazy.plan["folders"]), key=len, reverse=True))
        self._folder = re.compile(f"{_MACRO}|({_BEFORE_PATH})({folders})(?={_AFTER_FOLDER})")

    def require_same_environment(self) -> None:
        """Before and after each step, since an upgrade may come at any time in those hours."""
        if fault := self.lazy.environment_fault():
            raise UserError(f"{self.lazy.name} {fault}. Run `opkiln repair {self.lazy.name}`.")

    @functools.cached_property
    def inputs(self) -> Path:
        try:
            with zipfile.ZipFile(self.lazy.path / INPUTS) as archive:
                archive.extractall(self.work / "inputs")
        except zipfile.BadZipFile:
            raise UserError(
                f"{self.lazy.path / INPUTS} is damaged. Run `opkiln repair {self.lazy.name}`."
            ) from None
        return self.work / "inputs"

    @functools.cached_property
    def _toolkit(self) -> str:
        """For a node that lacks the one of the install. A job never downloads anything."""
        torch = self.lazy.torch()
        if toolkit := torch and commands.find_for(torch):
            return toolkit.path
        raise UserError(
            f"{self.lazy.name} has files left to build, and this machine has no CUDA toolkit for"
            f" them. Run `opkiln toolkit install`, or `opkiln install {self.lazy.name}` on a"
            " machine that has one."
        )

    def _place_of(self, folder: str) -> str:
        kind = self.lazy.plan["folders"][folder]
        if kind == "inputs":
            return f"{self.inputs}/files{folder}"
        if kind == "site" and not self._is_rehearsal:
            return str(self.lazy.site)
        return (
            self._toolkit
            if kind == "toolkit" and not os.path.isdir(f"{folder}/include")
            else folder
        )

    def _moved(self, word: str) -> str:
        found = None if word.startswith("-D") else _LAUNCHED_COMPILER.search(word)
        if found and not os.path.exists(found[0]):
            return word[: found.start()] + (shutil.which(found[1]) or found[1])
        return self._folder.sub(lambda it: it[1] + self._place_of(it[2]) if it[2] else it[0], word)

    def _program(self, path: str) -> str:
        if os.path.exists(path):
            return path
        name = os.path.basename(path)
        return f"{self._toolkit}/bin/nvcc" if name == "nvcc" else shutil.which(name) or path

    def _replay(self, mode: str, command: Mapping[str, Any], words: Sequence[str]) -> Any:
        """What subprocess takes to run `words` as `command` was run."""
        variables = {name: self._moved(value) for name, value in command["variables"].items()}
        variables["PATH"] = os.pathsep.join([command["variables"]["PATH"], *os.get_exec_path()])
        settings = [f"{name}={value}" for name, value in variables.items()]
        directory = self._moved(command["directory"])
        own = {"TMPDIR": str(self.work)} if mode != "daemon" else {}
        program = self._program(command["words"][0])
        replay = [BINARY, "replay-command", mode, *settings, "--", program, *words]
        return {"command": replay, "cwd": directory, "env": {**os.environ, **own}}

    def compile_call(self, file: DeferredFile, is_idle: bool) -> Any:
        """It writes the object into `work`."""
        self.require_same_environment()
        words = [*map(self._moved, file.compile["words"][1:]), "-o", f"{self.work}/{file.name}.o"]
        return self._replay("idle" if is_idle else "daemon", file.compile, words)

    def explain(self, output: str) -> str:
        return diagnose(output.replace(f"{self._moved(self.lazy.plan['root'])}/", ""))

    def _run_linker(self, library: Mapping[str, Any], words: Sequence[str], output: Path) -> None:
        call = self._replay("plain", library["link"], [*words, "-o", str(output)])
        status, said = processes.run(**call)
        if status != 0:
            raise UserError(f"{library['path']} does not link:\n{self.explain(said)}")

    def link(
        self,
        library: Mapping[str, Any],
        objects: Mapping[str, Path | None],
        output: Path,
        more: Sequence[str] = (),
        first: Sequence[str] = (),
    ) -> Library:
        """`objects` has what takes the place of some of the link's words."""
        words = [objects.get(it, it) for it in (*first, *library["link"]["words"][1:])]
        moved = [str(it) if isinstance(it, Path) else self._moved(it) for it in words if it]
        self._run_linker(library, [*moved, *more], output)
        return Library(output)

    def _verify(self, file: DeferredFile, code: Library) -> None:
        faults = [
            f"does not define {it}" for it in set(file.functions) - code.symbols(defined=True)
        ]
        faults += [f"exports the variable {it}" for it in code.variables()]
        if faults:
            raise UserError(
                f"{file.source} {min(faults)}, which its source did not show, so it cannot be"
                f" loaded on its own. Run `opkiln install {self.lazy.name}` without --lazy."
            )
        if fault := gpu_fault([code], self.lazy.plan["gpus"]):
            raise UserError(f"{file.source} {fault}. Its setup.py decides that.")

    def link_alone(self, file: DeferredFile, made: Path) -> None:
        """Writes NAME.code.so and NAME.so into `work`, as runtime.cpp loads them."""
        library, code = file.library, self.work / f"{file.name}.code.so"
        others = dict.fromkeys([*library["objects"], *(it["object"] for it in library["files"])])
        soname = f"-Wl,-soname,$ORIGIN/{code.name}"
        forwarders = library.get("forwarders", [])  # Before CUDA's static runtime, in its place.
        linked = self.link(library, {**others, file.object: made}, code, [soname], forwarders)
        linked.set_run_path([])  # Its library has loaded all that it needs.
        self._verify(file, linked)
        # Without any object, a linker leaves out the names.
        bare = ["-shared", "-nostdlib", "-Wl,-z,noexecstack", "-xassembler", os.devnull, "-xnone"]
        stand_in = self.work / "library.so"
        self._run_linker(library, [*bare, f"-Wl,-soname,{library['soname']}"], stand_in)
        both = ["-Wl,--no-as-needed", str(stand_in), str(code)]
        self._run_linker(library, [*bare, *both], self.work / f"{file.name}.so")
