"""Gives the checked wheel of a source tree for a target: from a cache, or built."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, Collection, NamedTuple, Sequence

from opkiln import _native
from opkiln._packages import normal_name, portability, transaction, variables, wheel_file
from opkiln._packages.build import Build
from opkiln._packages.check import Checker, MissingCudaPartError
from opkiln._packages.fit import needs_torch
from opkiln._packages.installed import LIBRARY_NAME, fields, files_under, read_libraries
from opkiln._packages.lazy.packing import LazyWheel
from opkiln._packages.library import Library
from opkiln._packages.progress.watcher import report_cached_wheel
from opkiln._packages.recipe import without_credentials
from opkiln._packages.source import Source
from opkiln._packages.stored_wheels import StoredWheels, requirements_of, torch_identity
from opkiln._packages.target import Target
from opkiln._system.messages import UserError, say


class Wheel(NamedTuple):
    path: Path
    metadata: str
    recipe: dict[str, Any]  # Its part of the package's recipe.


def _stamps(project: Path) -> dict[str, tuple[int, int]]:
    stats = {file: os.lstat(file) for file in transaction.libraries_in_project(str(project))}
    return {file: (stat.st_ino, stat.st_ctime_ns) for file, stat in stats.items()}


class Wheels:
    """`undo` ends with the install, and takes back what an editable build did to its project."""

    def __init__(self, target: Target, undo: contextlib.ExitStack) -> None:
        self.makes_wheels_to_keep = False  # None is editable then, and all are published.
        self.never_builds = False  # The metadata that an sdist states is then good enough.
        self.journal_site = target.environment.scheme["purelib"]
        self._target, self._undo = target, undo
        self.checker = undo.enter_context(Checker(target))
        self._builds: dict[str, Build] = {}
        self._metadata: dict[str, str] = {}
        self._held: dict[str, Wheel] = {}

    def _identity(self, source: Source) -> str:
        return json.dumps(
            [source.digest or str(source.project), source.settings, source.is_editable]
        )

    def _for_this_torch(self, source: Source) -> str:
        return self._identity(source) + torch_identity(self._target) * source.depends_on_torch

    def _values(self, source: Source) -> dict[str, str]:
        torch = self._target.torch() if source.depends_on_torch or source.may_use_cuda else None
        defaults = variables.defaults_for(source, has_cuda=bool(torch and torch.cuda))
        return {**defaults, **self._target.variables, **source.variables}

    def stored(self, source: Source) -> StoredWheels:
        return StoredWheels(source, self._target, self._values(source))

    def _build_of(self, source: Source) -> Build:
        build = self._builds.get(identity := self._for_this_torch(source))
        # An installer that has started over has removed its earlier checkout.
        if build is None or not build.project.exists():
            build = self._builds[identity] = Build(source, self._target, self._values(source))
        return build

    def _find_metadata(self, source: Source) -> str:
        lacks_torch = source.depends_on_torch and self._target.torch() is None
        record = None if lacks_torch else self.stored(source).first_fitting()
        if record and not self.never_builds:
            self.checker.warm_up(record["details"]["uses_torch"])
        if record:
            return str(record["details"]["metadata"])
        is_costly = lacks_torch or (self.never_builds and source.may_use_cuda)
        stated = source.stated_metadata() if is_costly or source.has_static_metadata else None
        if stated is None and not lacks_torch:
            self._explain_miss(source)
        return stated or self._build_of(source).metadata() or self.get(source).metadata

    def metadata(self, source: Source) -> str:
        """To resolve with. It may be a guess until the wheel is there."""
        source.is_editable &= not self.makes_wheels_to_keep
        if (identity := self._identity(source)) not in self._metadata:
            self._metadata[identity] = self._find_metadata(source)
        return self._metadata[identity]

    def _explain_miss(self, source: Source) -> None:
        is_first = self._for_this_torch(source) not in self._builds
        is_worth_saying = is_first and source.is_native and source.digest and not self.never_builds
        if is_worth_saying and (reason := self.stored(source).describe_nearest()):
            say(reason)

    def get(self, source: Source) -> Wheel:
        if self._for_this_torch(source) not in self._held:
            wheel = self._take(source) or self._make(source)
            self._held[self._for_this_torch(source)] = wheel
            self._metadata[self._identity(source)] = wheel.metadata
        return self._held[self._for_this_torch(source)]

    def _wheel(self, source: Source, path: Path, read: Sequence[str], uses_torch: bool) -> Wheel:
        values = {**self._target.variables, **source.variables}
        names = variables.relevant_names(source, values, read)
        recipe = {
            "source": source.digest if source.is_sdist else None,
            "settings": source.settings,
            "variables": {it: without_credentials(values[it]) for it in names if it in values},
            "gpus": self._target.gpus if source.may_use_cuda else [],
            "torch": torch_identity(self._target) if uses_torch else None,
        }
        return Wheel(path, wheel_file.read(path, "METADATA"), recipe)

    def _libraries(self, folder: Path) -> list[Library]:
        return read_libraries(files_under(folder), self._target.environment.abi)

    def _check(
        self, source: Source, path: Path, read: Collection[str], others: Sequence[Library] = ()
    ) -> None:
        """Later builds and checks then see it, as they may depend on it."""
        names, folder = wheel_file.members(path), self._target.new_folder("unpacked")
        if source.is_native or any(map(LIBRARY_NAME.search, names)):
            libraries = [*self._libraries(wheel_file.unpack(path, folder)), *others]
            # A package that brings its CUDA sources may build them when it is used.
            if not any(name.endswith(".cu") for name in names):
                self.checker.require_cuda_part(source, self._values(source), libraries)
            if variables.FIRST_GPU in read:
                self.checker.require_other_gpus(source.name, libraries, self.makes_wheels_to_keep)
            else:
                self.checker.require_gpu_code(source.name, libraries, self._target.gpus)
            self.checker.require_loading(libraries, [str(folder)])
            self._target.lend(folder)

    def _take(self, source: Source) -> Wheel | None:
        stored, tried = self.stored(source), set()
        for everywhere in (False, True):
            for record in stored.fitting(everywhere):
                details = record["details"]
                title = f"{details['name']} {details['version']}"
                self.checker.warm_up(details["uses_torch"])
                path = None if record["digest"] in tried else stored.fetch(record)
                tried.add(record["digest"])
                if path is None:
                    continue
                try:
                    self._check(source, path, details["variables"])
                except UserError as error:
                    say(f"a cached wheel of {title} will not do: {error}")
                    continue
                cache = "local cache" if record["is_local"] else "remote cache"
                report_cached_wheel(source.name, title, cache, record["compile_ms"] / 1000)
                if self.makes_wheels_to_keep and record["is_local"]:
                    _native.keep_wheel(stored.key, details, str(path), True, record["compile_ms"])
                return self._wheel(source, path, details["variables"], details["uses_torch"])
        return None

    def _make_editable(self, source: Source, build: Build) -> Wheel:
        change = transaction.Change("", library_tree=str(source.project))
        if source.is_native:
            with transaction.locked(self.journal_site):
                self._undo.enter_context(transaction.transaction(self.journal_site, [change]))
        before = _stamps(source.project) if source.is_native else {}
        path = build.wheel()
        after = _stamps(source.project) if source.is_native else {}
        written = [file for file in after if after[file] != before.get(file)]
        in_place = (file for file in written if not file.startswith(f"{source.project}/build/"))
        libraries = read_libraries(in_place, self._target.environment.abi)
        self._check(source, path, build.variables_read, libraries)
        uses_torch = source.is_native and (build.imported_torch or any(map(needs_torch, libraries)))
        return self._wheel(source, path, list(build.variables_read), uses_torch)

    def _make(self, source: Source) -> Wheel:
        self._explain_miss(source)
        build = self._build_of(source)
        say(f"building {source.name}")
        build.allow_deferring(self._target.is_lazy)
        while True:
            try:
                return self._make_with_cuda_part(source, build)
            except UserError as error:
                if build.turn_to_own_compiler(error):
                    say(f"that failed, so {source.name} is built again without the embedded Clang")
                elif build.stop_deferring(error):
                    say(f"building all of {source.name}, since with its files deferred {error}")
                else:
                    raise

    def _make_with_cuda_part(self, source: Source, build: Build) -> Wheel:
        try:
            return self._make_with(source, build)
        except MissingCudaPartError as error:
            raise build.ignored_failure() or error from None

    def _make_with(self, source: Source, build: Build) -> Wheel:
        start = time.monotonic()
        if source.is_editable:
            return self._make_editable(source, build)
        built, top = build.wheel(), self._target.new_folder("repacked")
        libraries = self._libraries(wheel_file.unpack(built, top, as_installed=False))
        lazy = LazyWheel(build, self._target, top, libraries)
        obstacle = portability.remove_builders_paths(top, libraries, build, self._target)
        obstacle = obstacle or portability.unknown_input(build, self._target)
        if any(map(needs_torch, libraries)) and not source.depends_on_torch:
            obstacle = "it links to torch unexpectedly"
        libraries = self._libraries(top)
        uses_torch = bool(libraries) and (build.imported_torch or any(map(needs_torch, libraries)))
        wheel = self._wheel(source, built, list(build.variables_read), uses_torch)
        record = self._record(build, wheel, libraries) if source.digest and not obstacle else None
        if lazy.has_stubs:
            lazy.add_folder(self.journal_site, record)
        self._check(source, wheel_file.pack(top, built), build.variables_read)
        if source.digest and obstacle and libraries:
            say(f"the wheel of {source.name} is not cached, since {obstacle}")
        elif record and not lazy.has_stubs:
            took_ms = round(1000 * (time.monotonic() - start))
            key, details = record["key"], record["details"]
            _native.keep_wheel(key, details, str(built), record["is_published"], took_ms)
        return wheel

    def _record(self, build: Build, wheel: Wheel, libraries: list[Library]) -> dict[str, Any]:
        """How it is stored."""
        stored = self.stored(build.source)
        details = {
            "name": normal_name(fields(wheel.metadata, "Name")[0]),
            "version": fields(wheel.metadata, "Version")[0],
            "file_name": wheel.path.name,
            "metadata": wheel.metadata,
            "variables": stored.variable_digests(build.variables_read),
            "gpus": wheel.recipe["gpus"],
            **requirements_of(libraries),
            "cpu_features": _native.cpu_features() if build.progress.is_for_this_cpu else [],
            "uses_torch": wheel.recipe["torch"] is not None,
        }
        is_published = self.makes_wheels_to_keep or build.source.is_sdist
        return {"key": stored.key, "details": details, "is_published": is_published}
