"""Runs a project's build backend with the target's torch, the launcher and its own tools."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Iterable, Sequence

from opkiln import _native
from opkiln._packages import normal_name, uv_settings
from opkiln._packages.build_gpus import BuildGpus
from opkiln._packages.build_tools import borrow_torch, install_tools
from opkiln._packages.diagnosis import COMPILE_ERROR, diagnose
from opkiln._packages.installed import distributions
from opkiln._packages.placeholders import FAILED, Placeholders
from opkiln._packages.progress.state import Progress
from opkiln._packages.progress.watcher import Watcher
from opkiln._packages.source import Source
from opkiln._packages.target import SCRIPTS, Target
from opkiln._packages.variables import FIRST_GPU
from opkiln._packages.workarounds import Workaround, workaround_for
from opkiln._system import BINARY, processes
from opkiln._system.installer import SOURCE_OPTIONS
from opkiln._system.messages import UserError, say, say_once
from opkiln._toolkit import commands

# Projects that are meant to be built without isolation use these without declaring them. Without
# ninja, torch compiles one file at a time.
_USUAL_TOOLS = ("ninja", "packaging", "wheel")


class BuildError(UserError):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


def _applying(requirements: Iterable[str], python: str) -> list[Any]:
    """Without torch, since the build gets the target's whatever it declares."""
    from packaging.requirements import Requirement

    marks = {"python_full_version": python, "python_version": python.rpartition(".")[0]}
    return [
        each
        for each in map(Requirement, requirements)
        if (each.marker is None or each.marker.evaluate(marks))
        and normal_name(each.name) != "torch"
    ]


class Build:
    def __init__(self, source: Source, target: Target, variables: dict[str, str]) -> None:
        self.source, self._target, self._variables = source, target, variables
        self.folder = target.new_folder("build")
        # uv builds again in the same unpacked folder, which must therefore stay as it came.
        self.project = source.copy_to(self.folder / "source") if source.is_sdist else source.project
        self.root = self.project if source.is_sdist else source.root
        self.tools: list[str] = []
        self.toolkit: dict[str, str] = {}
        self.variables_read: set[str] = set()
        self.files_read: set[str] = set()
        self.imported_torch = False
        (self.folder / "journal").touch()
        (self.folder / "tmp").mkdir()
        self.progress = Progress(self.folder / "journal", source.name, self.root, source.files)
        self._watcher = Watcher(self.progress, target.is_verbose)
        self.placeholders = Placeholders(self.folder / "placeholders")
        self._gpus = BuildGpus(self.folder / "gpus", source, target, variables)
        self.lazy_name = ""  # If set, its CUDA files may be deferred, to a folder of that name.
        self.deferrals = self.placeholders.folder / "deferrals"
        self._workarounds: list[Workaround] = []
        self._kind = "editable" if source.is_editable else "wheel"
        self._is_ready = self._has_only_own_compiler = False

    def _lent(self) -> list[str]:
        is_needed = self.source.depends_on_torch or self.source.is_native
        return self._target.lent() if is_needed else []

    def _provide(self, requirements: Iterable[str], anew: bool = False) -> None:
        """Gets those that the build would not find, or with `anew` the newest of all."""
        present = distributions([*self.tools, *self._lent(), *self._target.environment.paths])

        def is_met(each: Any) -> bool:
            found = present.get(normal_name(each.name))
            has_version = found and each.specifier.contains(found.version, prereleases=True)
            return bool(has_version and not each.extras and not each.url and not anew)

        wanted = _applying(requirements, self._target.environment.version)
        if missing := sorted({str(each) for each in wanted if not is_met(each)}):
            folder = install_tools(self._target, missing)
            # A tool may depend on it.
            for path in [*folder.glob("torch"), *folder.glob("torch-*")]:
                shutil.rmtree(path)
            self.tools.insert(0, str(folder))

    def _declared_tools(self) -> list[str]:
        tools = [*self.source.build_system["requires"]]
        if self._target.installer.uv:
            tools += uv_settings.extra_build_dependencies(self.source.name)
        return tools

    def _get_toolkit(self) -> None:
        torch = self._target.torch() if self.source.may_use_cuda else None
        if torch is None or torch.cuda is None:
            return
        if _native.switches()["no_compile"] and commands.find_for(torch) is None:
            raise UserError(
                f"no cached wheel of {self.source.name} fits, and OPKILN_NO_COMPILE is set."
                " Run `opkiln wheel` for it on a machine that publishes."
            )
        os.environ[SOURCE_OPTIONS] = json.dumps(self._target.source_options())
        self.toolkit = commands.ensure_for(torch, self._target.is_verbose)
        if not self._target.gpus:
            say_once("no GPU is visible and --arch is not given, so each package chooses its own")

    def _get_ready(self) -> None:
        source, target = self.source, self._target
        expects_torch = source.declared_torch or "torch" in target.request.named
        if expects_torch and source.depends_on_torch and target.torch() is None:
            borrow_torch(target, source.declared_torch or "torch")
        self._get_toolkit()
        self._provide(self._declared_tools())
        if source.depends_on_torch and source.is_native:
            with contextlib.suppress(UserError):
                self._provide(_USUAL_TOOLS)
        self._provide_what_backend_asks_for()

    def _provide_what_backend_asks_for(self) -> None:
        self._provide(self._call(f"get_requires_for_build_{self._kind}")["value"] or [])

    def _prepare(self) -> None:
        if self._is_ready:
            return
        try:
            self._get_ready()
        except BuildError as error:
            if "No module named 'torch'" in error.output and self._target.torch() is None:
                borrow_torch(self._target)
                self._get_ready()
            else:
                # The environment's own tools may meet the project's bounds and still be too old.
                try:
                    self._provide(self._declared_tools(), anew=True)
                    self._provide_what_backend_asks_for()
                except UserError:
                    raise error from None
        self._is_ready = True

    def _environment(self) -> dict[str, str]:
        environment, folders = self._target.environment, [*self.tools, *self._lent()]
        programs = [*(f"{folder}/bin" for folder in folders), environment.scheme["scripts"]]
        return {
            **self._gpus.apply_to(self._variables),
            **self.toolkit,
            **self.placeholders.variables,
            "PYTHONPATH": self._target.python_variables(folders)["PYTHONPATH"],
            "PATH": os.pathsep.join([*programs, *os.get_exec_path()]),
            "TMPDIR": str(self.folder / "tmp"),
            "_OPKILN_JOURNAL": str(self.folder / "journal"),
            "_OPKILN_PACKAGE": self.source.name,
            "_OPKILN_PACKAGE_ROOT": str(self.root),
            "_OPKILN_OWN_COMPILER": "1" if self._has_only_own_compiler else "",
            "_OPKILN_LAZY": self.lazy_name,
            "_OPKILN_EDITABLE": "1" if self.source.is_editable else "",
        }

    def _run(self, command: Sequence[str], log: Path) -> int:
        options = {"cwd": self.project, "env": self._environment(), "start_new_session": True}
        with log.open("wb") as output, log.open("rb") as written, self._watcher.status:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            with processes.child(command, signal.SIGTERM, **options, **streams) as process:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.5)
                    self._watcher.update(written.read())
                    if self.placeholders.is_any_opened():
                        break
        return process.wait()

    def _failure(self) -> BuildError:
        """Of the latest call."""
        output = (self.folder / "log").read_text("utf-8", "replace")
        cause = diagnose(re.sub(rf"{re.escape(str(self.folder))}/source/", "", output), self.root)
        message = f"{self.source.name} does not build:\n{cause}\n{self._watcher.where_output_is()}"
        return BuildError(message, output)

    def ignored_failure(self) -> BuildError | None:
        """Some builds go on without an extension that does not compile."""
        failure = self._failure()
        return failure if re.search(COMPILE_ERROR, failure.output, re.M) else None

    def _work_around_failure(self) -> bool:
        """Of the latest call. Gives whether another is worth a try."""
        output = (self.folder / "log").read_text("utf-8", "replace")
        if self._gpus.stop_simulating(output):
            return True
        if (workaround := workaround_for(output, self._workarounds)) is None:
            return False
        self._workarounds.append(workaround)
        say(f"trying {self.source.name} again {workaround.notice}")
        self._provide(filter(None, [workaround.tool]), anew=True)
        self._variables = workaround.applied_to(self._variables)
        return True

    def _call(self, hook: str, *arguments: Any) -> dict[str, Any]:
        while (result := self._try_call(hook, *arguments)) is None:
            if not self._work_around_failure():
                raise self._failure()
        return result

    def _try_call(self, hook: str, *arguments: Any) -> dict[str, Any] | None:
        """Every hook takes the config settings last."""
        system, report, log = self.source.build_system, self.folder / "call", self.folder / "log"
        call = {
            "backend": system["build-backend"],
            "backend_path": [str(self.project / path) for path in system.get("backend-path", [])],
            "hide": [os.path.realpath(SCRIPTS), str(SCRIPTS)],
            "site_folders": self.tools,
            "hook": hook,
            "arguments": [*arguments, self.source.settings or None],
        }
        report.write_text(json.dumps(call))
        runner = [self._target.environment.python, str(SCRIPTS / "run_backend.py"), str(report)]
        self._watcher.log.write(f"opkiln: calling {hook}\n".encode())
        status = self._run([BINARY, "run", "--", *runner], log)
        result: dict[str, Any] = json.loads(report.read_text())
        if status != 0 or "value" not in result:
            return None
        self.variables_read.update(result["variables"])
        self.variables_read.update([FIRST_GPU] if self._gpus.chose_by_first() else [])
        self.files_read.update(result["files"])
        self.imported_torch |= result["imported_torch"]
        return result

    def metadata(self) -> str | None:
        """None if the backend can tell it only by building."""
        self._prepare()
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        hook = f"prepare_metadata_for_build_{self._kind}"
        name = self._call(hook, str(folder))["value"]
        return (folder / name / "METADATA").read_text("utf-8", "replace") if name else None

    def _start_over(self) -> None:
        self.progress.start_over()
        if self.source.is_sdist:
            shutil.rmtree(self.project)
            self.source.copy_to(self.project)
        else:
            self.source.remove_earlier_objects()

    def allow_deferring(self, is_lazy: bool | None) -> None:
        """As Target.is_lazy has it."""
        self.progress.is_lazy = None if self.source.is_editable else is_lazy
        # No two installs share it, so a builder that lags behind cannot touch a later install.
        name = f"{self.source.name.replace('-', '_')}.lazy-{os.urandom(6).hex()}"
        self.lazy_name = name if self.progress.is_lazy else ""

    def stop_deferring(self, error: UserError) -> bool:
        """Whether the stubs may be at fault, so that a whole build is worth a try."""
        if isinstance(error, BuildError) or not any(self.deferrals.glob("*.json")):
            return False
        self.allow_deferring(None)
        self._start_over()
        return True

    def turn_to_own_compiler(self, error: UserError) -> bool:
        """Whether another build is worth a try, in which the embedded Clang compiles nothing."""
        text = error.output if isinstance(error, BuildError) else ""
        errors = "\n".join(re.findall(r".*\b(?:error|FAILED)\b.*", text))
        if self._has_only_own_compiler or not self.progress.may_blame_clang(errors):
            return False
        self._has_only_own_compiler = True
        self._start_over()
        return True

    def _build_with_placeholders(self, folder: str) -> dict[str, Any]:
        while True:
            with self.placeholders.offered(self.progress.placeholders):
                result = self._try_call("build_wheel", folder)
            if result is None and self._work_around_failure():
                self.placeholders = Placeholders(self.placeholders.folder)
                self._start_over()
                continue
            made = self.progress.placeholders
            if not (reasons := self.placeholders.reasons_to_run_again(made, result is None)):
                break
            # The files start over, and a failure would otherwise leave that unexplained.
            for reason in (
                reasons if self._target.is_verbose else [it for it in reasons if FAILED in it][:1]
            ):
                say(f"building {self.source.name} again, since {reason}")
            self._start_over()
        if result is None:
            raise self._failure()
        return result

    def wheel(self) -> Path:
        self._prepare()
        if not self.source.is_sdist:
            self.source.remove_earlier_objects()
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        with self._watcher.building(self.source.name):
            if self.source.is_editable:
                result = self._call("build_editable", str(folder))
            else:
                try:
                    result = self._build_with_placeholders(str(folder))
                finally:
                    # A plain pip would take the library with stubs for up to date, and install it.
                    if not self.source.is_sdist and self.deferrals.exists():
                        self.source.remove_earlier_objects()
        if not result["has_hook"]:
            raise UserError(
                f"the backend of {self.source.name} makes no editable install. Drop -e."
            )
        return folder / str(result["value"])
