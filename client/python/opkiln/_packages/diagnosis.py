"""Finds the first real error in a build's output, and its remedy."""

from __future__ import annotations

import re
import textwrap

# The best kind first, each with how many lines after it belong to it.
_ERRORS = [
    (r"^\s*\S+?(:\d+:(\d+:)?|\(\d+\):) (fatal |catastrophic )?error\b", 2),
    (r"^\s*(opkiln: error)", 0),
    (r"^\s*(nvcc|ptxas|nvlink|fatbinary)\b.*\b(fatal|error) *:", 0),
    (
        r"undefined reference to|\bld(\.\w+)?: (error|cannot)|^\s*\S+: (fatal )?error: (?!command)",
        0,
    ),
    (r"^\s*CMake Error", 3),
    (r"^\s*[\w.]*(Error|Exception)(: |$)", 2),
    (r"^\s*(ERROR|error): |no such option|unexpected argument", 1),
]
_REMEDIES = {
    r"_get_cuda_arch_flags": 'No GPU is visible. Name yours, as in --arch "9.0", and try again.',
    r"OPKILN_NO_COMPILE is set": "Install it once without that, on a machine that publishes.",
    r"Unsupported gpu architecture|Unknown CUDA arch": (
        "This toolkit cannot build for that GPU. Correct --arch or TORCH_CUDA_ARCH_LIST, or"
        " install a torch for a CUDA version that has it."
    ),
    r"Python\.h: No such file": "Install Python's headers, which Debian calls python3-dev.",
    r"No space left on device": "Make room, or set TMPDIR to a folder on another disk.",
    r"Killed|signal 9": "The machine ran out of memory. Free some, or set NVCC_THREADS=1.",
    r"No module named '(\w+)": "Its build needs the module {0}. Install that first.",
    r"(\S+): No such file or directory": "Install the development package that has {0}.",
    r"cannot find -l(\S+)": "Install lib{0}.so, or name its folder in LIBRARY_PATH.",
}
_FOR_COMPILE_ERRORS = "Its source does not compile with this torch. Try a newer release of it."


def diagnose(output: str) -> str:
    lines = output.splitlines()
    start, following, kind = max(len(lines) - 5, 0), 5, len(_ERRORS)
    for index, (pattern, count) in enumerate(_ERRORS):
        if found := [at for at, line in enumerate(lines) if re.search(pattern, line)]:
            start, following, kind = found[0], count, index
            break
    shown = [line[:400] for line in lines[start : start + following + 1]]
    error = textwrap.dedent("\n".join(shown)).partition("[end of output]")[0].strip()
    # A Python error's cause may be only in the last frame above it.
    context = "\n".join([error, *lines[max(start - 4, 0) : start]] if kind else [error])
    for pattern, remedy in _REMEDIES.items():
        if match := re.search(pattern, context):
            return f"{error}\n{remedy.format(*match.groups())}"
    return f"{error}\n{_FOR_COMPILE_ERRORS}" if kind == 0 else error
