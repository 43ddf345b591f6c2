"""Resolves with uv, by running the request against a scratch copy of the environment's metadata.

That fills uv's cache, so the same request then takes moments in the environment itself.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from opkiln._packages import normal_name, recipe, wheel_file
from opkiln._packages.installed import Distribution, distributions
from opkiln._packages.request import Request
from opkiln._packages.resolve import (
    OWN_SETTING,
    Conflict,
    Incoming,
    Job,
    Placeholders,
    Resolution,
    ResolutionError,
    Server,
)
from opkiln._packages.target import SCRIPTS, Target
from opkiln._packages.transaction import Change
from opkiln._system import processes
from opkiln._system.messages import UserError

_STUB_MARK = "opkiln-stub"
_LOGGED = re.compile(r"^(DEBUG|TRACE|INFO|WARN) .*\n?", re.M)
_REQUIRES_TORCH = re.compile(r"transitive dependency for ([\w.-]+)\S*?==(\S+): torch(?![\w-])(.*)")


def _accepts(allowed: str, version: str) -> bool:
    """`allowed` is as uv logs it: ">=2.8, <2.8+" stands for ==2.8."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    parts = re.sub(r"<([\w.]+)\+(?!\w)", r"<=\1", re.sub(r"\{.*\}|^\*$", "", allowed)).split("|")
    try:
        return any(SpecifierSet(part).contains(version, prereleases=True) for part in parts)
    except InvalidSpecifier:
        return True


def _conflict_in(log: str, job: Job) -> Conflict | None:
    for name, version, allowed in _REQUIRES_TORCH.findall(log) if job.kept_torch else ():
        file = re.search(rf"Selecting: {re.escape(f'{name}=={version}')} .*\((.*)\)", log)
        is_new = file and file[1] != "installed" and normal_name(name) not in job.accepted_conflicts
        if file and is_new and not _accepts(allowed, job.kept_torch):
            wanted = re.sub(r">=(\S+), <\1\+", r"==\1", allowed)
            return Conflict(normal_name(name), version, wanted, file[1].endswith(".whl"))
    return None


def _write_stub(distribution: Distribution, site: Path) -> None:
    """uv takes it for the package, and can uninstall it."""
    stub = site / f"{distribution.name.replace('-', '_')}-{distribution.version}.dist-info"
    stub.mkdir()
    names = ["METADATA", "WHEEL", "INSTALLER", "direct_url.json", "uv_build.json", _STUB_MARK]
    # uv judges a folder by its pyproject.toml, and would miss an edit of a kernel.
    names += [] if "dir_info" in distribution.origin else ["uv_cache.json"]
    texts = {name: distribution.read(name) for name in names}
    texts.update({"METADATA": distribution.metadata, _STUB_MARK: distribution.name, "RECORD": ""})
    texts = {name: text for name, text in texts.items() if text or name == "RECORD"}
    texts["RECORD"] = "".join(f"{stub.name}/{name},,\n" for name in texts)
    for name, text in texts.items():
        (stub / name).write_text(text, "utf-8")


class _ScratchInstall(Resolution):
    def __init__(self, target: Target, job: Job, placeholders: Placeholders) -> None:
        self._target, self._job, self._placeholders = target, job, placeholders
        self._request = request = Request(job.arguments)
        self._variables = {**target.variables, "PYTHONPATH": str(SCRIPTS)}
        self._options = ["--no-build-isolation", f"-C{OWN_SETTING}={os.urandom(8).hex()}"]
        self._options += target.installer_options
        self._dropped = ["--no-build-isolation", "--no-cache"]
        if request.has("--no-cache") or self._variables.pop("UV_NO_CACHE", "0") in ("1", "true"):
            self._options += ["--cache-dir", str(target.work / "uv-cache")]
            self._dropped.append("--cache-dir")
        self._prefix = target.new_folder("scratch")
        self._scratch_site = Path(self._scheme_of(str(self._prefix))["purelib"])
        if folder := request.last("--target"):
            folder = os.path.abspath(folder)
            self._scheme = dict.fromkeys(["purelib", "platlib", "data"], folder)
            self._scheme.update(scripts=f"{folder}/bin", headers=f"{folder}/include")
        else:
            self._scheme = self._scheme_of(request.last("--prefix"))
        self.site = self._scheme["purelib"]
        self._installed = distributions([self.site, self._scheme["platlib"]])
        self._staged: dict[str, Distribution] = {}
        self._removed: set[str] = set()

    def _scheme_of(self, prefix: str | None) -> dict[str, str]:
        environment = self._target.environment
        python = f"python{environment.version.rpartition('.')[0]}"
        data = os.path.abspath(prefix or environment.scheme["data"])
        site = f"{data}/lib/{python}/site-packages"
        own = {"purelib": site, "platlib": site, "scripts": f"{data}/bin", "data": data}
        return {
            **(own if prefix else environment.scheme),
            "headers": f"{data}/include/site/{python}",
        }

    def _run(self, arguments: Sequence[str], is_shown: bool, tick: Any) -> tuple[int, str]:
        command = [*self._target.installer.command(), *self._options, *arguments]
        log = self._target.new_folder("uv") / "log"
        with Server(self._variables) as server, log.open("wb") as output:
            streams: Any = {} if is_shown else {"stdout": output, "stderr": subprocess.STDOUT}
            with processes.child(command, env=server.variables, **streams) as process:
                for question, answer in server.questions(process, tick):
                    answer(self._placeholders.answer(question, server))
        return process.returncode, log.read_text("utf-8", "replace")

    def resolve(self) -> bool:
        """Returns whether there is anything more to do."""
        self._scratch_site.mkdir(parents=True)
        stubbed = {name: it for name, it in self._installed.items() if it.version}
        for distribution in stubbed.values():
            _write_stub(distribution, self._scratch_site)
        unwanted = ["--target", "--prefix", "--quiet", "--verbose", "--compile-bytecode", "--color"]
        arguments = self._request.without(*self._dropped, *unwanted)
        arguments += ["--prefix", str(self._prefix), "--verbose", "--color=never"]
        status, log = self._run(arguments, False, lambda: None)
        if conflict := _conflict_in(log, self._job):
            raise conflict
        shown = re.sub(r"^Using .* interpreter at.*\n", "", _LOGGED.sub("", log), flags=re.M)
        if self._request.has("--dry-run", "--check") and not status:
            sys.stderr.write("" if self._job.is_quiet else shown)
            return False
        if status != 0:
            raise ResolutionError(f"uv could not get what was asked for:\n{shown.strip()}")
        self._read_result(set(stubbed))
        return True

    def _read_result(self, stubbed: set[str]) -> None:
        self.incoming, self._removed = [], stubbed
        for name, each in distributions([self._scratch_site]).items():
            source = self._placeholders.sources.get(name)
            if each.read(_STUB_MARK):
                self._removed.discard(name)
            else:
                url = each.origin.get("url")
                self.incoming.append(Incoming(name, each.metadata, url, source, each.has_local_tag))
                self._staged[name] = each
            if source or each.read(_STUB_MARK):
                shutil.rmtree(each.info)

    def unpack(self, package: Incoming, is_wanted: Callable[[str], object]) -> list[Path]:
        return [it for it in self._staged[package.name].recorded_files() if is_wanted(str(it))]

    def unpacked(self) -> Path:
        return self._scratch_site

    def _place(self, file: Path) -> Path:
        tops = {
            "purelib": self._scratch_site,
            "scripts": self._prefix / "bin",
            "data": self._prefix,
        }
        key = next(key for key, top in tops.items() if top in file.parents)
        return self._scheme[key] / file.relative_to(tops[key])

    def changes(self, wheels: Mapping[str, Path | None]) -> list[Change]:
        changes = []
        for name in {*self._staged, *self._removed}:
            staged, earlier = self._staged.get(name), self._installed.get(name)
            written = list(map(self._place, staged.recorded_files())) if staged else []
            if wheel := wheels.get(name):
                scheme = {**self._scheme, "headers": f"{self._scheme['headers']}/{name}"}
                written += wheel_file.installed_files(wheel, scheme)
                written.append(Path(self.site, self._staged[name].info.name, "RECORD"))
            removed = earlier.owned_files(self._scheme["scripts"]) if earlier else []
            changes.append(Change(name, removed, written))
        return changes

    def install(self, wheels: Mapping[str, Path | None], heartbeat: Callable[[], None]) -> None:
        # A build may add a label to its version, which the index does not know.
        pins = [
            f"{it.name}=={it.version.partition('+')[0] if it.source else it.version}"
            for it in self.incoming
            if not it.url
        ]
        arguments = self._request.without(*self._dropped)
        arguments += ["-c", self._target.write_list(pins)] if pins else []
        arguments += [] if self._request.has("--strict", "--no-deps") else ["--strict"]
        status, log = self._run(arguments, not self._job.is_quiet, heartbeat)
        if built := {name: wheel for name, wheel in wheels.items() if wheel and not status}:
            status, log = self._replace_placeholders(built, heartbeat)
        if status != 0:
            raise UserError(f"uv could not install the wheels:\n{log.strip() or 'See above.'}")

    def _replace_placeholders(self, wheels: Mapping[str, Path], tick: Any) -> tuple[int, str]:
        names = ("direct_url.json", "uv_cache.json")
        installed = distributions([self.site])
        notes = {
            package: {it: installed[package].read(it) for it in names}
            for package in wheels
            if package in installed
        }
        self._options = ["--no-cache", "--no-index", *self._target.installer_options]
        self._variables["UV_REQUIRE_HASHES"] = "0"
        arguments = ["--no-deps", "--reinstall", "--link-mode=hardlink", *map(str, wheels.values())]
        status, log = self._run([*arguments, *self._request.destination_options()], False, tick)
        installed = distributions([self.site, self._scheme["platlib"]])
        for package, texts in notes.items() if not status else ():
            # It would otherwise seem to have come from a file that is about to be deleted.
            recipe.edit_metadata(installed[package], {n: texts[n] or None for n in names})
        return status, log


@contextlib.contextmanager
def resolve(target: Target, job: Job, placeholders: Placeholders) -> Iterator[Resolution | None]:
    scratch = _ScratchInstall(target, job, placeholders)
    yield scratch if scratch.resolve() else None
