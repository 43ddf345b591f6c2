"""Downloads what a toolkit lacks. The `opkiln` binary chooses the toolkit that builds get."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from opkiln._system import BINARY
from opkiln._system.messages import say, say_once
from opkiln._system.torch_build import TorchBuild
from opkiln._toolkit import ToolkitError, compilers, libraries
from opkiln._toolkit.compilers import major_of
from opkiln._toolkit.folder import Folder, locked
from opkiln._toolkit.tools import Tools


class Toolkit(NamedTuple):
    """An entry of `opkiln toolkit ls --json`."""

    cuda: str
    path: str
    origin: str
    problem: str
    has_libraries: bool
    host_compiler: str
    host_compiler_problem: str
    proved: bool
    chosen: bool


def _list_toolkits(torch: TorchBuild | None, options: list[str]) -> dict[str, Any]:
    variables = {"_OPKILN_PREFIX": sys.prefix, **os.environ}
    if torch:
        variables["_OPKILN_PACKAGE_DIRS"] = str(torch.folder.parent)
    command = [BINARY, "toolkit", "ls", "--json", *options]
    listing = subprocess.run(command, env=variables, stdout=subprocess.PIPE)
    if listing.returncode != 0:
        raise SystemExit(listing.returncode)  # It has said why.
    return dict(json.loads(listing.stdout))


class _Survey:
    """What this machine has of one CUDA version, and whether that needs a download."""

    def __init__(self, torch: TorchBuild | None, cuda: str | None = None) -> None:
        self._torch, self._names_version = torch, cuda is not None
        cuda = cuda or (torch.cuda if torch else None)
        if cuda is None:
            cause = f"torch {torch.version} is built without CUDA" if torch else "torch is not here"
            raise ToolkitError(f"{cause}, so name a version, as in --cuda 12.8.")
        self.cuda = cuda
        self.is_obtainable = compilers.is_obtainable(cuda)
        # torch accepts any minor version, but its libraries serve only its own.
        self.for_torch = bool(torch and torch.cuda and major_of(torch.cuda) == major_of(cuda))
        self.torch_site = torch.folder.parent if torch and torch.cuda == cuda else None
        self.refresh()

    def refresh(self, proves: bool = False) -> None:
        options = ["--cuda", self.cuda] * self._names_version + ["--prove"] * proves
        report = _list_toolkits(self._torch, options)
        self.folder: str = report["folder"]
        self.cuda_home: str = report["cuda_home"]
        self.own_home = Path(self.folder, f"cuda-{self.cuda}")
        toolkits = [Toolkit(**entry) for entry in report["toolkits"]]
        self.own = next((each for each in toolkits if Path(each.path) == self.own_home), None)
        self.found = next(
            (it for it in toolkits if it.chosen and self._needs_no_download(it)), None
        )

    def prove(self) -> None:
        """Costs nothing once the chosen toolkit has passed."""
        has_failed = self.found is None and self.own and self.own.problem
        if has_failed or (self.found and not self.found.proved):
            self.refresh(proves=True)

    def _needs_no_download(self, toolkit: Toolkit) -> bool:
        suits = toolkit.cuda.startswith(f"{major_of(self.cuda)}.")
        if toolkit.origin == "OPKILN_NVCC" and not self._names_version:
            if not suits:
                cause = f"is nvcc {toolkit.cuda}" if toolkit.cuda else f"fails: {toolkit.problem}"
                raise ToolkitError(
                    f"torch needs CUDA {self.cuda}, and what OPKILN_NVCC names {cause}. Unset it."
                )
            if toolkit is not self.own:
                return True
        must_be_exact = self._names_version or self.is_obtainable
        if toolkit.problem or not (toolkit.cuda == self.cuda if must_be_exact else suits):
            return False
        if self.for_torch and toolkit is self.own:
            return libraries.is_complete(self.own_home, self.cuda, self.torch_site)
        return toolkit.has_libraries or not self.for_torch


@contextlib.contextmanager
def _locked(survey: _Survey, is_verbose: bool) -> Iterator[Folder]:
    """The survey is then fresh, as another process may have done the work meanwhile."""
    if not survey.folder:
        raise ToolkitError("there is no folder for a toolkit. Set HOME or XDG_DATA_HOME.")
    while True:
        with locked(Path(survey.folder), is_verbose) as folder:
            survey.refresh()
            # A node with another kind of CPU may have taken the folder.
            if Path(survey.folder) == folder.path:
                yield folder
                return


def _unusable(survey: _Survey) -> ToolkitError:
    cause = (survey.own.problem or "it is incomplete") if survey.own else "it has no nvcc"
    return ToolkitError(
        f"{survey.own_home} cannot be used on this machine: {cause}\nIf programs may not run from"
        " that disk, set XDG_DATA_HOME to a folder on another. If it works on no machine, delete"
        " that link to get a new one."
    )


def _download_toolkit(folder: Folder, survey: _Survey) -> None:
    def complete(home: Path) -> None:
        if survey.for_torch:
            libraries.complete(folder, home, survey.cuda, survey.torch_site)

    if survey.own and not survey.own.cuda:
        raise _unusable(survey)  # Its nvcc does not start here, and a second copy would not either.
    if survey.own is None or survey.own.problem:
        compilers.install_nvcc(folder, survey.cuda, survey.torch_site, complete)
    complete(survey.own_home)
    survey.refresh(proves=True)


def _download_missing(survey: _Survey, is_verbose: bool) -> Toolkit:
    if survey.found is None:
        compilers.check_obtainable(survey.cuda)
    with _locked(survey, is_verbose) as folder:
        if survey.found is None:
            _download_toolkit(folder, survey)
        survey.prove()
        # A compiler that the user has named is never replaced.
        is_named = any(map(os.environ.get, ["NVCC_CCBIN", "CUDAHOSTCXX"]))
        if survey.found and survey.found.host_compiler_problem and not is_named:
            compilers.install_gxx(folder, Path(survey.found.path))
            survey.refresh(proves=True)
    if survey.found is None:
        raise _unusable(survey)
    if not survey.found.host_compiler:
        cause = survey.found.host_compiler_problem or survey.found.problem
        raise ToolkitError(f"the nvcc in {survey.found.path} cannot be used: {cause}.")
    return survey.found


def _add_tools(survey: _Survey, toolkit: Toolkit, is_verbose: bool, insists: bool) -> None:
    """A toolkit of the machine's gets them through its view. Most builds can do without them."""
    home = Path(toolkit.path)
    is_own = home.parent == Path(survey.folder)
    place = home if is_own else Path(survey.folder, f"tools-{toolkit.cuda}")
    tools = Tools(home, place, toolkit.cuda, insists)
    if survey.folder and tools.is_any_due():
        try:
            with locked(Path(survey.folder), is_verbose) as folder:
                tools.add(folder, toolkit.host_compiler)
        except OSError as error:  # As in an image whose toolkit can only be read.
            say_once(f"going on with the toolkit as it is, since nothing can be added: {error}")
        survey.refresh()


def variables_for(toolkit: Toolkit) -> dict[str, str]:
    variables = {"CUDA_HOME": toolkit.path}
    usual = shutil.which(os.environ.get("CXX", "c++"))
    if not usual or not os.path.samefile(usual, toolkit.host_compiler):
        # torch hands CC to nvcc, and compiles C files with it.
        compiler = Path(toolkit.host_compiler)
        for_c = compiler.name.replace("clang++", "clang").replace("g++", "gcc")
        variables.update(CC=str(compiler.with_name(for_c)), CXX=str(compiler))
    return variables


def _ensure(survey: _Survey, is_verbose: bool, insists: bool = False) -> Toolkit:
    survey.prove()
    toolkit = survey.found
    if toolkit is None or not toolkit.host_compiler:
        toolkit = _download_missing(survey, is_verbose)
    _add_tools(survey, toolkit, is_verbose, insists)
    say_once(f"CUDA {toolkit.cuda} is in {toolkit.path}, and compiles with {toolkit.host_compiler}")
    return toolkit


def find_for(torch: TorchBuild) -> Toolkit | None:
    """The toolkit that builds for this CUDA torch get, unless it has yet to be downloaded."""
    return _Survey(torch).found


def ensure_for(torch: TorchBuild, is_verbose: bool = False) -> dict[str, str]:
    """Downloads what builds for this torch lack. Returns the variables to give `opkiln run`."""
    survey = _Survey(torch)
    try:
        toolkit = _ensure(survey, is_verbose)
    except ToolkitError:
        # As on a cluster with no network. torch accepts another minor version.
        survey.is_obtainable = False
        survey.refresh()
        survey.prove()
        if survey.found is None or not survey.found.host_compiler:
            raise
        say(f"CUDA {torch.cuda} cannot be downloaded, so this build uses another version")
        toolkit = _ensure(survey, is_verbose)
    return {
        **variables_for(toolkit),
        "OPKILN_NVCC": f"{toolkit.path}/bin/nvcc",
        "_OPKILN_PACKAGE_DIRS": str(torch.folder.parent),  # The view is of this torch's libraries.
    }


def install(torch: TorchBuild | None, cuda: str | None, is_verbose: bool) -> None:
    survey = _Survey(torch, cuda)
    variables = variables_for(_ensure(survey, is_verbose, insists=True))
    variables["CUDA_HOME"] = survey.cuda_home
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()))


def path(torch: TorchBuild | None, cuda: str | None) -> None:
    survey = _Survey(torch, cuda)
    survey.prove()
    if survey.found is None:
        command = "opkiln toolkit install" + (f" --cuda {cuda}" if cuda else "")
        raise ToolkitError(f"no complete toolkit for CUDA {survey.cuda} is here. Run `{command}`.")
    print(survey.cuda_home)
