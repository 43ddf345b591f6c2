"""`opkiln run -- uv sync` and `uv add`. uv does all that it would, but its builds are ours."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any, ContextManager, Mapping, Sequence

from opkiln._packages import install, normal_name, recipe, transaction, wheel_file
from opkiln._packages.installed import Distribution, distributions, fields
from opkiln._packages.plan import Planner
from opkiln._packages.request import Request
from opkiln._packages.resolve import Server
from opkiln._packages.stored_wheels import torch_identity
from opkiln._packages.target import SCRIPTS, Target
from opkiln._system import processes
from opkiln._system.environment import Environment
from opkiln._system.installer import INSIDE_INSTALL, Installer
from opkiln._system.messages import UserError, say
from opkiln._system.toml import read_toml

_CHANGE_THE_LOCK = ("--locked", "--frozen", "--upgrade", "--upgrade-package")
_CHANGE_NOTHING = ("--dry-run", "--check", "--no-sync", "--script")


def _torchs_closure(locked: Sequence[Mapping[str, Any]]) -> set[str]:
    names = ["torch"]
    for name in names:
        for package in (each for each in locked if each["name"] == name):
            lists = [package.get("dependencies", [])]
            lists += package.get("optional-dependencies", {}).values() if name != "torch" else []
            names += {each["name"] for listed in lists for each in listed} - set(names)
    return set(names)


class _Sync(contextlib.ExitStack):
    def __init__(self, uv: str, arguments: Sequence[str], action: str) -> None:
        super().__init__()
        self._uv, self._action = uv, action
        at = arguments.index(action)
        self._given = Request([*arguments[:at], *arguments[at + 1 :]])
        start = Path(self._given.last("--directory") or ".", self._given.last("--project") or ".")
        self._folders = [start.resolve(), *start.resolve().parents]
        self._planners: dict[tuple[str, bool], Planner] = {}
        self._recipes: dict[str, dict[str, Any]] = {}

    def _root(self) -> Path:
        return next((it for it in self._folders if (it / "uv.lock").is_file()), self._folders[0])

    def _locked(self) -> list[dict[str, Any]]:
        return list(read_toml(self._root() / "uv.lock").get("package", []))

    def _sync_again(self, *unwanted: str) -> list[str]:
        """The same choice of extras and groups, from the lock as it is now."""
        if self._action == "sync":
            kept = self._given.without(*_CHANGE_THE_LOCK, *unwanted)
        else:
            kept = [*self._given.only("--directory", "--project"), "--inexact"]
            kept += self._given.source_options() if "--no-cache" not in unwanted else []
        return ["sync", "--frozen", *kept]

    def _lend_locked_torch(self, target: Target) -> None:
        """uv builds before it installs, so the environment may have an earlier torch or none."""
        locked, installed = self._locked(), target.installed().get("torch")
        versions = {each["version"] for each in locked if each["name"] == "torch"}
        if not versions or (installed and versions == {installed.version}):
            return
        folder = target.new_folder("locked-torch") / "venv"
        others = {each["name"] for each in locked} - _torchs_closure(locked)
        command = [self._uv, *self._sync_again("--python", "--active", "--no-install-package")]
        command += ["--python", target.environment.python]
        command += [f"--no-install-package={name}" for name in others]
        variables = {**target.variables, "UV_PROJECT_ENVIRONMENT": str(folder), "UV_LOCKED": "0"}
        status, output = processes.run(command, env=variables)
        if status != 0:
            raise UserError(f"cannot get the locked torch to build with:\n{output}")
        target.lend(next(folder.glob("lib/*/site-packages")))

    def _planning(self, environment: Environment, request: Request) -> ContextManager[Planner]:
        transaction.recover(environment.sites)
        return install.planning(environment, Installer(environment.python, self._uv), request)

    def _planner(self, python: str, is_locked: bool) -> Planner:
        if (python, is_locked) not in self._planners:
            request = Request([*self._given.source_options(), *self._given.only("--verbose")])
            planning = self._planning(Environment(python), request)
            self._planners[python, is_locked] = planner = self.enter_context(planning)
            planner.wheels.never_builds = not is_locked
            if is_locked:
                self._lend_locked_torch(planner.target)
        return self._planners[python, is_locked]

    def _answer(self, question: Mapping[str, Any], server: Server) -> str:
        planner = self._planner(question["python"], is_locked=question["event"] == "build")
        source, folder = server.source_of(question, planner.target), Path(question["folder"])
        if question["event"] == "metadata":
            return wheel_file.write_metadata(planner.wheels.metadata(source), folder).name
        wheel = planner.wheels.get(source)
        self._recipes[normal_name(fields(wheel.metadata, "Name")[0])] = wheel.recipe
        shutil.copyfile(wheel.path, folder / wheel.path.name)
        return wheel.path.name

    def run(self, arguments: Sequence[str]) -> int:
        ours = {"PYTHONPATH": str(SCRIPTS), "UV_NO_BUILD_ISOLATION": "1", INSIDE_INSTALL: "1"}
        # Its spinners would write over the progress of a build.
        ours["UV_NO_PROGRESS"] = os.environ.get("UV_NO_PROGRESS", "1")
        server = Server({**os.environ, **ours})
        with server, processes.child([self._uv, *arguments], env=server.variables) as process:
            for question, answer in server.questions(process):
                answer(self._answer(question, server))
        return process.returncode

    def _python(self) -> str:
        active = os.environ.get("VIRTUAL_ENV") if self._given.has("--active") else None
        folder = active or os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
        return str(self._root() / folder / "bin/python")

    def _is_stale(self, planner: Planner, package: Distribution, entry: Mapping[str, Any]) -> bool:
        """uv's cache tells neither one torch nor one GPU from another."""
        target = planner.target
        libraries = package.libraries(target.environment.abi)
        if made := recipe.read(package):
            has_code = any(each.has_device_code for each in libraries)
            lacks_gpu = has_code and made.get("gpus") and set(target.gpus) - set(made["gpus"])
            return bool(lacks_gpu) or made.get("torch") not in (None, torch_identity(target))
        tags = tuple(f"-{tag}.whl" for tag in fields(package.read("WHEEL"), "Tag"))
        has_that_wheel = any(str(it).count(tag) for it in entry.get("wheels", ()) for tag in tags)
        if package.has_local_tag and not has_that_wheel:
            return bool(libraries) and target.torch() is not None
        return "sdist" in entry and planner.misfit(libraries) is not None

    def write_recipes(self) -> None:
        if self._recipes and os.path.exists(python := self._python()):
            installed = distributions(Environment(python).sites)
            for name in self._recipes.keys() & installed.keys():
                recipe.write(installed[name], self._recipes[name], self._given, os.environ)

    def replace_stale_builds(self) -> int:
        if self._given.has(*_CHANGE_NOTHING) or not os.path.exists(python := self._python()):
            return 0
        environment = Environment(python)
        with self._planning(environment, Request([])) as planner:
            installed = distributions(environment.sites)
            stale = {
                name
                for entry in self._locked()
                if (name := entry["name"]) in installed.keys() - self._recipes.keys()
                and ("sdist" in entry or "wheels" not in entry)
                and self._is_stale(planner, installed[name], entry)
            }
        if not stale:
            return 0
        say(f"uv's build of {', '.join(sorted(stale))} may be for another torch or GPU")
        options = [f"--{it}-package={name}" for name in stale for it in ("reinstall", "no-binary")]
        self._planners.clear()
        return self.run([*self._sync_again("--no-cache"), "--no-cache", *options])


def run(uv: str, arguments: Sequence[str], action: str) -> None:
    with _Sync(uv, arguments, action) as sync:
        status = sync.run(arguments)
        if status == 0 and action != "lock":
            sync.write_recipes()
            status = sync.replace_stale_builds()
            sync.write_recipes()
        if status != 0:
            sys.exit(status)  # uv has said why.
    install.await_uploads_or_warn()
