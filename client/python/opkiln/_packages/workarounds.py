"""What lets a build that fails with today's tools succeed. Each is a rule about a tool.

The daemon has those for a single file's compile, in recipes/command/old_sources.hpp.
"""

from __future__ import annotations

import re
from typing import Collection, Mapping, NamedTuple


class Workaround(NamedTuple):
    symptom: str  # A pattern for the failed build's output.
    notice: str
    tool: str = ""  # A requirement.
    variable: tuple[str, str] | None = None  # Words to add to that variable.

    def applied_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        if self.variable is None:
            return dict(variables)
        name, words = self.variable
        return {**variables, name: f"{variables.get(name, '')} {words}".strip()}


def _undeclared(module: str) -> Workaround:
    notice = f"with {module}, which it needs and does not declare"
    # Without NumPy, torch warns in nearly the same words.
    return Workaround(rf"Error: No module named '{module}'", notice, tool=module)


_WORKAROUNDS = [
    Workaround(
        r"No module named 'pkg_resources'",
        "with a setuptools that still has pkg_resources",
        tool="setuptools<81",
    ),
    Workaround(
        r"cannot import name 'packaging' from 'pkg_resources'"
        r"|No module named 'setuptools\.(extern|command\.(test|upload|register))'"
        r"|Invalid dash-separated key",
        "with an older setuptools, as the newer ones have removed what it uses",
        tool="setuptools<70",
    ),
    *map(_undeclared, ["numpy", "Cython", "pybind11", "psutil"]),
    Workaround(
        r"No such file or directory: 'cmake'|cmake: (command )?not found"
        r"|Cannot find CMake|CMake must be installed|CMake [\d.]+ or higher is required",
        "with a CMake from the package index",
        tool="cmake>=3.31",
    ),
    Workaround(
        r"Compatibility with CMake < 3\.5 has been removed",
        "with the rules of CMake 3.5, the oldest that this CMake has",
        variable=("CMAKE_POLICY_VERSION_MINIMUM", "3.5"),
    ),
    # nvcc warns of the launch, and the link then misses the kernel. Both files need the flag.
    Workaround(
        r"(?s)-static-global-template-stub=true.*(undefined reference|isn't defined)",
        "with kernel templates that other files can launch, as before CUDA 13",
        variable=("NVCC_APPEND_FLAGS", "-static-global-template-stub=false"),
    ),
]


def workaround_for(output: str, tried: Collection[Workaround]) -> Workaround | None:
    untried = (each for each in _WORKAROUNDS if each not in tried)
    return next((each for each in untried if re.search(each.symptom, output)), None)
