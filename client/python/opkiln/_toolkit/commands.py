"""`opkiln toolkit install` and `opkiln toolkit path`."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._system.torch_build import find_torch
from opkiln._toolkit import ToolkitError, compilers, libraries
from opkiln._toolkit.compilers import major_of
from opkiln._toolkit.folder import Folder, locked, say

COMMAND = Path(os.path.abspath(__file__)).parents[1] / "bin" / "opkiln"


class Toolkit(NamedTuple):
    """An entry of `opkiln toolkit ls --json`."""

    cuda: str
    path: str
    origin: str
    problem: str
    host_compiler: str
    host_compiler_problem: str


def list_toolkits() -> dict[str, Any]:
    listing = subprocess.run([COMMAND, "toolkit", "ls", "--json"], stdout=subprocess.PIPE)
    if listing.returncode != 0:
        raise SystemExit(listing.returncode)  # It has said why.
    return dict(json.loads(listing.stdout))


class Search:
    """What this machine has of one CUDA version, by default torch's."""

    def __init__(self, cuda: str | None) -> None:
        torch = find_torch()
        cuda = cuda or (torch.cuda if torch else None)
        if cuda is None:
            cause = f"torch {torch.version} is built without CUDA" if torch else "torch is not here"
            raise ToolkitError(f"{cause}, so name a version, as in --cuda 12.8.")
        self.cuda = cuda
        # torch accepts any minor version, but lends its libraries only to its own.
        self.for_torch = bool(torch and torch.cuda and major_of(torch.cuda) == major_of(cuda))
        self.lender = torch.folder.parent if torch and torch.cuda == cuda else None
        self.look()

    def look(self) -> None:
        report = list_toolkits()
        self.folder: str = report["folder"]
        self.own_home = Path(self.folder, f"cuda-{self.cuda}")
        toolkits = [Toolkit(**entry) for entry in report["toolkits"]]
        self.own = next((each for each in toolkits if Path(each.path) == self.own_home), None)
        self.found = next(filter(self._fits, toolkits), None)

    def _fits(self, toolkit: Toolkit) -> bool:
        home = Path(toolkit.path)
        if toolkit.cuda != self.cuda or toolkit.problem:
            return False
        if not self.for_torch:
            return True
        if toolkit is self.own:
            return libraries.is_complete(home, self.cuda, self.lender)
        return libraries.serves_torch(home)


def _get_toolkit(folder: Folder, search: Search) -> None:
    if search.own is None or search.own.problem:
        compilers.install_nvcc(folder, search.cuda)
    if search.for_torch:
        libraries.complete(folder, search.own_home, search.cuda, search.lender)
    search.look()


def _get_missing(search: Search) -> Toolkit:
    if search.found is None:
        compilers.check_obtainable(search.cuda)
    if not search.folder:
        raise ToolkitError("there is no folder for a toolkit. Set HOME or XDG_DATA_HOME.")
    with locked(Path(search.folder)) as folder:
        search.look()
        if search.found is None:
            _get_toolkit(folder, search)
        # A compiler that the user has named is never replaced.
        is_named = any(map(os.environ.get, ["NVCC_CCBIN", "CUDAHOSTCXX"]))
        if search.found and not search.found.host_compiler and not is_named:
            compilers.install_gxx(folder, Path(search.found.path))
            search.look()
    if search.found is None:
        cause = search.own.problem if search.own else "it has no nvcc"
        raise ToolkitError(
            f"{search.own_home} cannot be used: {cause or 'it is not whole'}. If programs may not"
            " run from that disk, set XDG_DATA_HOME to a folder on another."
        )
    if not search.found.host_compiler:
        cause = search.found.host_compiler_problem
        raise ToolkitError(f"the nvcc in {search.found.path} cannot be used: {cause}.")
    return search.found


def variables_for(toolkit: Toolkit) -> dict[str, str]:
    variables = {"CUDA_HOME": toolkit.path}
    usual = shutil.which(os.environ.get("CXX", "c++"))
    if not usual or not os.path.samefile(usual, toolkit.host_compiler):
        # torch hands CC to nvcc, and compiles C files with it.
        compiler = Path(toolkit.host_compiler)
        for_c = compiler.name.replace("clang++", "clang").replace("g++", "gcc")
        variables.update(CC=str(compiler.with_name(for_c)), CXX=str(compiler))
    return variables


def ensure(cuda: str | None) -> Toolkit:
    search = Search(cuda)
    toolkit = search.found
    if toolkit is None or not toolkit.host_compiler:
        toolkit = _get_missing(search)
    say(f"CUDA {search.cuda} is in {toolkit.path}, and compiles with {toolkit.host_compiler}")
    return toolkit


def install(cuda: str | None) -> None:
    variables = variables_for(ensure(cuda))
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()))


def path(cuda: str | None) -> None:
    search = Search(cuda)
    if search.found is None:
        command = "opkiln toolkit install" + (f" --cuda {cuda}" if cuda else "")
        raise ToolkitError(f"no whole toolkit for CUDA {search.cuda} is here. Run `{command}`.")
    print(search.found.path)
