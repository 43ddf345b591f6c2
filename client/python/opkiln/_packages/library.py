"""What a shared library needs and offers, and which GPUs its device code is for."""

from __future__ import annotations

import mmap
import os
import struct
from typing import Iterator, NamedTuple

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SHT_DYNAMIC, _SHT_DYNSYM = 6, 11
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29
_STB_WEAK = 2
_FATBIN_MAGIC = 0xBA55ED50
_IMAGE_KINDS = {1: "compute", 2: "sm"}
_SUFFIX_FLAGS = {"a": 1 << 20, "f": 1 << 21}


class _Section(NamedTuple):
    name: int
    kind: int
    start: int
    size: int
    link: int


class Library:
    """Raises OSError, ValueError, IndexError or struct.error if the file is no sound library."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.needed: list[str] = []
        self.run_path: list[str] = []
        with self._mapped() as data:
            if data[:6] != _ELF_64_LITTLE_ENDIAN:
                raise ValueError(f"{path} is not a 64-bit library")
            table, count, names = struct.unpack_from("<40xQ12xHH", data)
            self._sections = [
                _Section(*struct.unpack_from("<II16xQQI", data, table + 64 * index))
                for index in range(count)
            ]
            self._fatbins = [
                section
                for section in self._sections
                if _text(data, self._sections[names].start + section.name) == ".nv_fatbin"
            ]
            for strings, (tag, value) in self._entries(data, _SHT_DYNAMIC, "<qQ"):
                if tag == _DT_NEEDED:
                    self.needed.append(_text(data, strings + value))
                elif tag in (_DT_RPATH, _DT_RUNPATH):
                    folders = _text(data, strings + value).replace("${ORIGIN}", "$ORIGIN")
                    self.run_path += folders.replace("$ORIGIN", os.path.dirname(path)).split(":")
        self.has_device_code = bool(self._fatbins)

    def _mapped(self) -> mmap.mmap:
        # Mapped anew for each question, as an environment has more libraries than we may keep open.
        with open(self.path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def _entries(
        self, data: mmap.mmap, kind: int, layout: str
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each entry of that kind of section, after the place of its strings."""
        for section in self._sections:
            if section.kind == kind:
                strings = self._sections[section.link].start
                table = data[section.start : section.start + section.size]
                yield from ((strings, entry) for entry in struct.iter_unpack(layout, table))

    def symbols(self, defined: bool) -> set[str]:
        """Those that it defines, or else those that it cannot be loaded without."""
        with self._mapped() as data:
            return {
                _text(data, strings + name)
                for strings, (name, info, section) in self._entries(data, _SHT_DYNSYM, "<IBxH16x")
                if (section != 0 if defined else section == 0 and info >> 4 != _STB_WEAK)
            }

    def targets(self) -> set[str]:
        """As nvcc names them: sm_90a for a cubin, and compute_80 for PTX."""
        found: set[str] = set()
        with self._mapped() as data:
            for section in self._fatbins:
                place, end = section.start, section.start + section.size
                while (place := data.find(struct.pack("<I", _FATBIN_MAGIC), place, end)) >= 0:
                    header, size = struct.unpack_from("<6xHQ", data, place)
                    found.update(_images(data, place + header, place + header + size))
                    place += max(header + size, 1)
        return found


def _text(data: mmap.mmap, start: int) -> str:
    return os.fsdecode(data[start : data.find(b"\0", start)])


def _images(data: mmap.mmap, place: int, end: int) -> Iterator[str]:
    while place < end:
        kind, header, size, capability, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, place)
        if header == 0:
            raise ValueError("its device code is damaged")
        if kind in _IMAGE_KINDS:
            suffix = "".join(letter for letter, flag in _SUFFIX_FLAGS.items() if flags & flag)
            yield f"{_IMAGE_KINDS[kind]}_{capability}{suffix}"
        place += header + size
