"""Downloads what a toolkit lacks. The `opkiln` binary chooses the toolkit that builds get."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._system import BINARY
from opkiln._system.messages import say, say_once
from opkiln._system.torch_build import TorchBuild
from opkiln._toolkit import ToolkitError, compilers, libraries
from opkiln._toolkit.compilers import major_of
from opkiln._toolkit.folder import Folder, locked


class Toolkit(NamedTuple):
    """An entry of `opkiln toolkit ls --json`."""

    cuda: str
    path: str
    origin: str
    problem: str
    has_libraries: bool
    host_compiler: str
    host_compiler_problem: str
    chosen: bool


def list_toolkits(torch: TorchBuild | None) -> dict[str, Any]:
    variables = {"_OPKILN_PREFIX": sys.prefix, **os.environ}
    if torch:
        variables["_OPKILN_PACKAGE_DIRS"] = str(torch.folder.parent)
    command = [BINARY, "toolkit", "ls", "--json"]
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

    def refresh(self) -> None:
        report = list_toolkits(self._torch)
        self.folder: str = report["folder"]
        self.own_home = Path(self.folder, f"cuda-{self.cuda}")
        toolkits = [Toolkit(**entry) for entry in report["toolkits"]]
        self.own = next((each for each in toolkits if Path(each.path) == self.own_home), None)
        asked = [each for each in toolkits if each.chosen or self._names_version]
        self.found = next(filter(self._needs_no_download, asked), None)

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


def _download_toolkit(folder: Folder, survey: _Survey) -> None:
    if survey.own is None or survey.own.problem:
        compilers.install_nvcc(folder, survey.cuda, survey.torch_site)
    if survey.for_torch:
        libraries.complete(folder, survey.own_home, survey.cuda, survey.torch_site)
    survey.refresh()


def _download_missing(survey: _Survey) -> Toolkit:
    if survey.found is None:
        compilers.check_obtainable(survey.cuda)
    if not survey.folder:
        raise ToolkitError("there is no folder for a toolkit. Set HOME or XDG_DATA_HOME.")
    with locked(Path(survey.folder)) as folder:
        survey.refresh()
        if survey.found is None:
            _download_toolkit(folder, survey)
        # A compiler that the user has named is never replaced.
        is_named = any(map(os.environ.get, ["NVCC_CCBIN", "CUDAHOSTCXX"]))
        if survey.found and survey.found.host_compiler_problem and not is_named:
            compilers.install_gxx(folder, Path(survey.found.path))
            survey.refresh()
    if survey.found is None:
        cause = survey.own.problem if survey.own else "it has no nvcc"
        raise ToolkitError(
            f"{survey.own_home} cannot be used: {cause or 'it is incomplete'}. If programs may not"
            " run from that disk, set XDG_DATA_HOME to a folder on another."
        )
    if not survey.found.host_compiler:
        cause = survey.found.host_compiler_problem
        raise ToolkitError(f"the nvcc in {survey.found.path} cannot be used: {cause}.")
    return survey.found


def variables_for(toolkit: Toolkit) -> dict[str, str]:
    variables = {"CUDA_HOME": toolkit.path}
    usual = shutil.which(os.environ.get("CXX", "c++"))
    if not usual or not os.path.samefile(usual, toolkit.host_compiler):
        # torch hands CC to nvcc, and compiles C files with it.
        compiler = Path(toolkit.host_compiler)
        for_c = compiler.name.replace("clang++", "clang").replace("g++", "gcc")
        variables.update(CC=str(compiler.with_name(for_c)), CXX=str(compiler))
    return variables


def _ensure(survey: _Survey) -> Toolkit:
    toolkit = survey.found
    if toolkit is None or not toolkit.host_compiler:
        toolkit = _download_missing(survey)
    say_once(f"CUDA {toolkit.cuda} is in {toolkit.path}, and compiles with {toolkit.host_compiler}")
    return toolkit


def find_for(torch: TorchBuild) -> Toolkit | None:
    """The toolkit that builds for this CUDA torch get, unless it has yet to be downloaded."""
    return _Survey(torch).found


def ensure_for(torch: TorchBuild) -> dict[str, str]:
    """Downloads what builds for this torch lack. Returns the variables to give `opkiln run`."""
    survey = _Survey(torch)
    try:
        toolkit = _ensure(survey)
    except ToolkitError:
        # As on a cluster with no network. torch accepts another minor version.
        survey.is_obtainable = False
        survey.refresh()
        if survey.found is None or not survey.found.host_compiler:
            raise
        say(f"CUDA {torch.cuda} cannot be downloaded, so this build uses another version")
        toolkit = _ensure(survey)
    return {**variables_for(toolkit), "OPKILN_NVCC": f"{toolkit.path}/bin/nvcc"}


def install(torch: TorchBuild | None, cuda: str | None) -> None:
    variables = variables_for(_ensure(_Survey(torch, cuda)))
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()))


def path(torch: TorchBuild | None, cuda: str | None) -> None:
    survey = _Survey(torch, cuda)
    if survey.found is None:
        command = "opkiln toolkit install" + (f" --cuda {cuda}" if cuda else "")
        raise ToolkitError(f"no complete toolkit for CUDA {survey.cuda} is here. Run `{command}`.")
    print(survey.found.path)
