"""The machine code of the kernels in an object or a library, whose cubins are not compressed."""

import re
import struct
import subprocess
from pathlib import Path

_CUBIN = re.compile(rb"\x7fELF\x02.{13}\xbe\x00", re.DOTALL)


def _sections(image):
    table, count, names = (
        *struct.unpack_from("<Q", image, 40),
        *struct.unpack_from("<HH", image, 60),
    )
    headers = [struct.unpack_from("<I20xQQ", image, table + 64 * index) for index in range(count)]
    strings = bytes(image[headers[names][1] : sum(headers[names][1:])])
    for name, start, size in headers:
        yield strings[name : strings.index(0, name)].decode(), bytes(image[start : start + size])


def kernel_code(*files):
    """By demangled name, without the suffixes of a merged file: the set of each one's codes."""
    found = []
    for file in files:
        data = memoryview(Path(file).read_bytes())
        for cubin in _CUBIN.finditer(data):
            found += [it for it in _sections(data[cubin.start() :]) if it[0].startswith(".text.")]
    symbols = "\n".join(name[len(".text.") :] for name, _ in found)
    names = subprocess.run(["c++filt"], input=symbols, capture_output=True, text=True, check=True)
    codes = {}
    for name, (_, code) in zip(names.stdout.splitlines(), found):
        codes.setdefault(re.sub(r"_opkiln\d+|_INTERNAL_\w+::", "", name), set()).add(code)
    return codes
