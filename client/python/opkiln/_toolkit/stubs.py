"""Libraries to link with in place of the driver's. NVIDIA's wheels have only their headers."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from opkiln._toolkit.folder import Folder


class Stub(NamedTuple):
    name: str
    headers: tuple[str, ...]  # The first must be there.
    prefix: str  # Of its functions.
    status: int  # What they all return: the code for a missing driver.


STUBS = (
    Stub("libcuda.so", ("cuda.h", "cudaProfiler.h", "cudaGL.h", "cudaEGL.h"), "cu", 34),
    Stub("libnvidia-ml.so", ("nvml.h",), "nvml", 9),
)


def _functions(header: str, prefix: str) -> set[str]:
    name = rf"({prefix}[A-Z]\w*)"
    declared = re.findall(rf"\b(?:CUDAAPI|DECLDIR)\s+{name}\s*\(", header)
    renamed = re.findall(rf"#\s*define\s+{name}[ \t]+(?:\w+\()?{name}", header)
    # With per-thread default streams, these macros add a suffix.
    per_thread = re.findall(rf"__CUDA_API_(PTDS|PTSZ)\({name}\)", header)
    return {
        *declared,
        *(each for pair in renamed for each in pair),
        *(f"{function}_{suffix.lower()}" for suffix, function in per_thread),
    }


def build(folder: Folder, stub: Stub, includes: list[Path], compiler: str) -> Path:
    headers = [each / name for each in includes for name in stub.headers if (each / name).exists()]
    text = "\n".join(header.read_text("utf-8", "replace") for header in headers)
    lines = [f"static int absent(void) {{ return {stub.status}; }}"]
    for function in sorted(_functions(text, stub.prefix)):
        lines.append(f'int {function}(void) __attribute__((alias("absent")));')
    source, library = folder.scratch / "stub.c", folder.scratch / stub.name
    source.write_text("\n".join(lines))
    # The loader looks only for the soname, and no file on a run path has that.
    command = [compiler, "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{stub.name}.1"]
    command += ["-x", "c", str(source), "-o", str(library)]
    folder.run(command, {}, "Check that this compiler can link.")
    return library
