"""Finds the first real error in a build's output, and its remedy where one is certain."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

# Not the same words in a line of source that a warning quotes.
_OUT_OF_MEMORY = (
    r"^\s*(virtual memory exhausted|\w+: out of memory allocating|what\(\): +std::bad_alloc)"
    r"|(LLVM ERROR|atastrophic error): out of memory|fatal *: Memory allocation failure"
    r"|error while loading shared libraries.*failed to map segment"
)
COMPILE_ERROR = r"^\s*\S+?(:\d+:(\d+:)?|\(\d+\):) (fatal |catastrophic )?error\b"
# The best kind first, each with how many lines after it belong to it.
_ERRORS = [
    (_OUT_OF_MEMORY, 0),
    (COMPILE_ERROR, 2),
    (r"^\s*(opkiln: error)", 0),
    (r"^\s*(nvcc|ptxas|nvlink|fatbinary)\b.*\b(fatal|error) *:", 0),
    (
        r"undefined reference to|\bld(\.\w+)?: (error|cannot)|^\s*\S+: (fatal )?error: (?!command)",
        0,
    ),
    (r"^\s*CMake Error", 6),
    (r"^\s*[\w.]*(Error|Exception)(: |$)", 2),
    (r"^\s*(ERROR|error): |no such option|unexpected argument", 1),
]
_MISSING_FILE = r"No such file|does not contain a CMakeLists|missing and no known rule|not exist"
_DEBIAN_PACKAGES = {
    r"Python\.h": "python3-dev",
    r"(?:google|sparsehash)/(?:dense|sparse)_hash_\w+": "libsparsehash-dev",
    r"libaio\.h": "libaio-dev",
    r"GL/gl\.h": "libgl-dev",
    r"EGL/egl\.h": "libegl-dev",
    r"infiniband/\w+\.h": "libibverbs-dev",
    r"boost/[\w/]+\.hpp": "libboost-dev",
}
_DEVICE_ATTRIBUTES = {
    "clockRate": "ClockRate",
    "memoryClockRate": "MemoryClockRate",
    "computeMode": "ComputeMode",
    "deviceOverlap": "GpuOverlap",
    "kernelExecTimeoutEnabled": "KernelExecTimeout",
}
_REMEDIES = {
    _OUT_OF_MEMORY: (
        "The compiler ran out of memory. If `ulimit -v` shows a limit, as on many login nodes, run"
        " `opkiln daemon stop` and build where there is none, such as in a job."
    ),
    r"Killed|signal 9": "The compiler was killed, as happens when a machine runs out of memory.",
    r"OPKILN_NO_COMPILE is set": "Install it once without that, on a machine that publishes.",
    r"Unsupported gpu architecture|Unknown CUDA arch": (
        "This toolkit cannot build for that GPU. Correct --arch or TORCH_CUDA_ARCH_LIST, or"
        " install a torch for a CUDA version that has it."
    ),
    r"_get_cuda_arch_flags": 'No GPU is visible. Name yours, as in --arch "9.0", and try again.',
    r"No space left on device": "Make room, or set TMPDIR to a folder on another disk.",
    r"cannot find -l([\w+-]+)": "Install lib{0}.so, or name its folder in LIBRARY_PATH.",
    **{
        rf"\b{header}: No such file": f"Install the package that Debian calls {package}."
        for header, package in _DEBIAN_PACKAGES.items()
    },
    **{
        rf"cudaDeviceProp.*no member.*\b{member}\b": (
            f"CUDA 13 has removed {member}. Get it with"
            f" cudaDeviceGetAttribute(&value, cudaDevAttr{attribute}, device)."
        )
        for member, attribute in _DEVICE_ATTRIBUTES.items()
    },
    r"THCState.*lazyInitCUDA": "torch has no THCState now, and nothing needs it. Delete that line.",
    r"error.*\b(THC?/\w+\.(?:h|cuh)|TH(?:Cuda|Float|Double|Long|Int|Byte)\w*(?:Tensor|Blas)\w*)": (
        "{0} was part of TH or THC, which torch 1.11 and later lack. Port that code to ATen."
    ),
    r"c10d/ProcessGroupNCCL\.hpp: No such file": (
        'torch 2.16 has removed that class. Add "torch<2.16" to the command, or port that code to'
        " c10d::nccl2."
    ),
    r"texture is not a template|\bcudaBindTexture": (
        "CUDA 12 has removed texture references. Use a cudaTextureObject_t, or else a torch for"
        " CUDA 11, of which 2.7 is the newest."
    ),
}


def _empty_submodule(root: Path, output: str) -> str | None:
    """One that the build has tried to use."""
    listing = root / ".gitmodules"
    text = listing.read_text("utf-8", "replace") if listing.is_file() else ""
    paths = re.findall(r"^\s*path *= *(.*?)\s*$", text, re.M)
    return next((it for it in paths if it in output and not any(root.glob(f"{it}/*"))), None)


def _remedy_for_project(context: str, output: str, root: Path) -> str | None:
    if re.search(_MISSING_FILE, context) and (path := _empty_submodule(root, output)):
        if (root / ".git").exists():
            return f"Its submodule {path} is empty. Run `git submodule update --init --recursive`."
        return f"This source lacks its submodule {path}. Get it with `git clone --recursive`."
    if found := re.search(r"No module named '(\w+)'", context):
        is_own = any(
            any(root.glob(it + found[1] + end)) for it in ("", "*/") for end in ("", ".py")
        )
        return None if is_own else f"Its build needs the module {found[1]}. Install that first."
    return None


def _remedy(context: str) -> str | None:
    found = ((re.search(pattern, context), remedy) for pattern, remedy in _REMEDIES.items())
    return next((remedy.format(*match.groups()) for match, remedy in found if match), None)


def diagnose(output: str, root: Path | None = None) -> str:
    """`root` is the folder of the project that was being built."""
    lines = output.splitlines()
    start, following = max(len(lines) - 5, 0), 5
    for pattern, count in _ERRORS:
        if found := [at for at, line in enumerate(lines) if re.search(pattern, line)]:
            start, following = found[0], count
            break
    shown = [line[:400] for line in lines[start : start + following + 1]]
    error = textwrap.dedent("\n".join(shown)).partition("[end of output]")[0].strip()
    # A Python error's cause may be only in the last frame above it.
    is_pythons = re.match(r"[\w.]*(Error|Exception)\b", error)
    context = "\n".join([error, *lines[max(start - 4, 0) : start]] if is_pythons else [error])
    remedy = (root and _remedy_for_project(context, output, root)) or _remedy(context)
    return f"{error}\n{remedy}" if remedy else error
