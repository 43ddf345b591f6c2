"""Reads cubins and PTX, and refuses those that a driver and GPU would."""

import math
import re
import struct
from collections import namedtuple

from errors import Result, require

# `needs` is the oldest driver that loads it, and `suffix` is "", "a" or "f". `variables` has
# the initial bytes by symbol, and only for a cubin.
Image = namedtuple("Image", "is_ptx capability suffix needs kernels variables")
Kernel = namedtuple("Kernel", "parameter_sizes max_threads static_shared_bytes registers")
_Section = namedtuple("_Section", "name kind flags address offset size link info alignment entry")

_NO_BITS = 8
_SIZED_VALUE = 4  # The one format of .nv.info record that has a payload.
_MAX_THREADS, _PARAMETER, _REGISTERS, _LARGE_PARAMETER = 0x05, 0x17, 0x2F, 0x45


def read_image(read, read_text):
    """`read(offset, size)` and `read_text()` fetch it, since the driver is given no length."""
    return _read_cubin(read) if read(0, 4) == b"\x7fELF" else _read_ptx(read_text())


def check_loadable(image, gpu, driver_version):
    require(
        image.needs <= driver_version,
        Result.UNSUPPORTED_PTX_VERSION if image.is_ptx else Result.INVALID_IMAGE,
        f"the image needs driver {image.needs}, and this is {driver_version}",
    )
    if image.suffix == "a":
        fits = image.capability == gpu.capability
    else:
        same_major = image.capability // 10 == gpu.capability // 10
        portable = image.is_ptx and not image.suffix
        fits = image.capability <= gpu.capability and (same_major or portable)
    require(
        fits,
        Result.INVALID_PTX if image.is_ptx else Result.NO_BINARY_FOR_GPU,
        f"code for sm_{image.capability}{image.suffix} does not run on {gpu.name}",
    )


def _read_cubin(read):
    header = struct.unpack("8xB7xHHIQQQIHHHHHH", read(0, 64))
    abi, _, machine, version, _, _, table, flags, _, _, _, _, count, names_index = header
    require(machine == 190 and abi in (7, 8), Result.INVALID_IMAGE, "this ELF file is no cubin")
    entries = [_Section(*row) for row in struct.iter_unpack("IIQQQQIIQQ", read(table, 64 * count))]
    data = read(0, max(s.offset + s.size for s in entries if s.kind != _NO_BITS))
    names = data[entries[names_index].offset :]
    sections = {names[s.name : names.index(0, s.name)].decode(): s for s in entries}

    def content(name):
        return data[sections[name].offset :][: sections[name].size]

    if abi == 7:
        capability, suffix, major = flags & 0xFF, "a" * bool(flags & 0x800), version // 10
    else:
        # The header no longer tells sm_90a from sm_90, but the assembler's command line does.
        note = content(".note.nv.tkinfo").decode("latin-1")
        capability, suffix = flags >> 8 & 0xFF, re.search(r"-arch sm_\d+([af]?)", note)[1]
        major = int(re.search(r"release (\d+)", note)[1])
    # Minor versions became compatible in CUDA 11.
    needs = 1000 * major + (10 * (version % 10) if major < 11 else 0)
    registers = dict(
        struct.unpack("II", value)
        for tag, value in _records(content(".nv.info") if ".nv.info" in sections else b"")
        if tag == _REGISTERS
    )
    kernels = {}
    for symbol in (name[9:] for name in sections if name.startswith(".nv.info.")):
        shared = sections.get(f".nv.shared.{symbol}")
        # From 9.0 on, the section also holds the kibibyte that the system keeps.
        shared_bytes = max(shared.size - 1024 * (capability >= 90), 0) if shared else 0
        used = registers.get(sections[f".text.{symbol}"].info & 0xFFFFFF, 0)
        kernels[symbol] = Kernel(*_read_info(content(f".nv.info.{symbol}")), shared_bytes, used)
    variables = _read_variables(sections, content)
    return Image(False, capability, suffix, needs, kernels, variables)


def _read_variables(sections, content):
    names, section_names, variables = content(".strtab"), list(sections), {}
    for name, _, index, offset, size in struct.iter_unpack("IHHQQ", content(".symtab")):
        symbol = names[name : names.index(0, name)].decode()
        home = section_names[index] if index < len(section_names) else ""
        if size and home in (".nv.global", ".nv.global.init", ".nv.constant3"):
            zeros = sections[home].kind == _NO_BITS
            variables[symbol] = bytes(size) if zeros else content(home)[offset : offset + size]
    return variables


def _records(info):
    position = 0
    while position < len(info):
        form, tag, size = struct.unpack_from("BBH", info, position)
        position += 4
        if form == _SIZED_VALUE:
            yield tag, info[position : position + size]
            position += size


def _read_info(info):
    sizes, max_threads = {}, 1024
    for tag, value in _records(info):
        if tag in (_PARAMETER, _LARGE_PARAMETER):
            ordinal, bits = struct.unpack("4xH2xI", value)
            sizes[ordinal] = bits >> 18 if tag == _PARAMETER else bits & 0xFFFF
        elif tag == _MAX_THREADS:
            max_threads = math.prod(struct.unpack("3I", value))
    return [sizes[ordinal] for ordinal in sorted(sizes)], max_threads


def _driver_for_ptx(major, minor):
    irregular = {(6, 5): 10020, (8, 6): 12070, (8, 7): 12080, (8, 8): 12090}
    return irregular.get((major, minor), 1000 * (major + 4) + 10 * minor if major >= 7 else 10000)


def _variable_sizes(space, text):
    declarations = re.findall(rf"\.{space}\b[^,;\n]*?\.[bsuf](\d+)\b[^,;\[\n]*(?:\[(\d+)\])?", text)
    return [int(bits) // 8 * int(count or 1) for bits, count in declarations]


def _read_ptx(text):
    version = re.search(r"^\.version (\d+)\.(\d+)", text, re.M)
    target = re.search(r"^\.target sm_(\d+)([af]?)", text, re.M)
    require(version and target, Result.INVALID_IMAGE, "this is neither a cubin nor PTX")
    kernels = {}
    entries = re.findall(r"\.entry ([\w$]+)\((.*?)\)(.*?)\{(.*?)^\}$", text, re.M | re.S)
    for symbol, parameters, directives, body in entries:
        bounds = re.search(r"\.maxntid ([\d, ]+)", directives)
        max_threads = math.prod(map(int, bounds[1].split(","))) if bounds else 1024
        shared_bytes = sum(_variable_sizes("shared .align", body))
        kernels[symbol] = Kernel(_variable_sizes("param", parameters), max_threads, shared_bytes, 0)
    needs = _driver_for_ptx(int(version[1]), int(version[2]))
    return Image(True, int(target[1]), target[2], needs, kernels, {})
