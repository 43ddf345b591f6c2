"""Which environment variables a wheel depends on."""

from __future__ import annotations

import hashlib
import re
from typing import Iterable, Mapping

from opkiln._packages.quirks import SWITCHES
from opkiln._packages.source import Source

# Counts as a variable that a build has read, if it asked torch about one GPU only.
FIRST_GPU = "first GPU"
# These say where tools are and how fast they run. The GPUs are a requirement of their own.
_OF_THE_MACHINE = re.compile(
    r"""_.*|(OPKILN|PIP|UV|XDG|CONDA|MAMBA|PYENV|CCACHE|SCCACHE|SLURM|SSL|SSH|LC|AWS)(_.*)?
    |PYTHON[A-Z]*|PATH|HOME|USER|LOGNAME|HOSTNAME|(OLD)?PWD|SHELL|SHLVL|TMP|TMPDIR|TEMP|VIRTUAL_ENV.*
    |LANG|LANGUAGE|TZ|TERM|COLUMNS|LINES|(?i:.*_proxy)|SOURCE_DATE_EPOCH|VERBOSE|CMAKE_VERBOSE_MAKEFILE
    |(NO_|FORCE_|CLI)COLOR.*|COLORTERM|PY_COLORS
    |.*_JOBS|NVCC_THREADS|(OMP|MKL)_NUM_THREADS|CMAKE_BUILD_PARALLEL_LEVEL|MAKEFLAGS|NINJA_STATUS
    |(CUDA|CUDNN|ROCM|HIP|SYCL)_(HOME|PATH|ROOT|DIR|VERSION)|CUDA_VISIBLE_DEVICES|NVIDIA_.*
    |CC|CXX|CPP|AR|LD|RANLIB|STRIP|NM|CUDACXX|CUDAHOSTCXX|NVCC_CCBIN|PYTORCH_NVCC
    |(LD_)?LIBRARY_PATH|LD_PRELOAD|CPATH|C(PLUS)?_INCLUDE_PATH
    |TORCH_CUDA_ARCH_LIST|TORCH_NO_COMPILER_WRAPPER|TORCH_EXTENSIONS_DIR|DISTUTILS_DEBUG
    |SETUPTOOLS_USE_DISTUTILS""",
    re.VERBOSE,
)
_SECRET = re.compile(r".*(TOKEN|SECRET|PASSWORD|CREDENTIALS?|_KEY|_AUTH)(_.*)?")
_SWITCH = re.compile(r"(?i)|[01]|on|off|true|false|yes|no")
# Build tools ask for these in order to shape their messages. A project may mean more by them.
_OF_THE_JOB = re.compile(r"CI|GITHUB_.*|GITLAB_.*|CIBUILDWHEEL")
# Compilers and CMake read these, in processes that are not traced.
_READ_BY_TOOLS = re.compile(
    r"(C|CXX|CPP|LD|CUDA|RUST|NVCC_(PRE|AP)PEND_)FLAGS|(CMAKE|SKBUILD)_.*|CUDAARCHS"
)


def defaults_for(source: Source, has_cuda: bool) -> dict[str, str]:
    """What a build gets unless the user says otherwise."""
    defaults = dict.fromkeys(SWITCHES.get(source.name, ()), "1")
    # Without this, such a setup.py downloads a wheel that was built for some other torch.
    switches = re.findall(r"\b[A-Z][A-Z0-9_]*_FORCE_BUILD\b", source.setup_py)
    defaults.update(dict.fromkeys(switches, "TRUE"))
    # Without this, many leave out their CUDA part where they see no GPU.
    return {**defaults, **({"FORCE_CUDA": "1"} if has_cuda else {})}


def relevant_names(source: Source, variables: Mapping[str, str], read: Iterable[str]) -> list[str]:
    """Those that the build was seen to read, and those that are set and that it may read."""
    mentioned = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", source.scripts))
    prefixes = tuple(re.findall(r"""["']([A-Z][A-Z0-9]+_)["']""", source.scripts))
    names = {name for name in read if not _OF_THE_JOB.fullmatch(name) or name in mentioned}
    names.update(
        name
        for name in variables
        if name in mentioned or name.startswith(prefixes) or _READ_BY_TOOLS.fullmatch(name)
    )
    secrets = {it for it in names if _SECRET.fullmatch(it)}
    names -= {it for it in secrets if not _SWITCH.fullmatch(variables.get(it, ""))}
    return sorted(name for name in names if not _OF_THE_MACHINE.fullmatch(name))


def digests(
    names: Iterable[str], variables: Mapping[str, str], prefix: str, salt: str
) -> dict[str, str]:
    """A record is shared, so it holds no values. An environment's folder makes no difference."""

    def digest(value: str) -> str:
        text = salt + (value if prefix == "/usr" else value.replace(prefix, "$PREFIX"))
        return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]

    found = {name: digest(variables[name]) if name in variables else "" for name in names}
    for name in ("CC", "CXX"):  # Which compiler it is does not matter, but options after it do.
        options = re.search(r"\s-.*", variables.get(name, ""))
        found[name] = digest(options[0]) if options else ""
    return found
