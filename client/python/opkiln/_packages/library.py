"""What a shared library needs and offers, and which GPUs its device code is for."""

from __future__ import annotations

import os
import re

from opkiln import _native


class Library:
    """Raises OSError or ValueError if the file is no sound library."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.name = os.path.basename(path)
        self._file = os.fsencode(path)
        # `glibc` is the newest version that it needs, as 2032 for 2.32, or 0.
        self.needed, texts, self.has_device_code, self.glibc = _native.describe_library(self._file)
        self.raw_run_path = [entry for text in dict.fromkeys(texts) for entry in text.split(":")]

    @property
    def run_path(self) -> list[str]:
        origin = os.path.dirname(self.path) or "."
        return [re.sub(r"\$(ORIGIN|{ORIGIN})", lambda _: origin, it) for it in self.raw_run_path]

    def finds(self, name: str, folders: list[str]) -> bool:
        """Whether the loader finds that library for this one, also looking in `folders`."""
        places = [os.fsencode(folder) for folder in self.run_path + folders if folder]
        return _native.is_on_library_path(os.fsencode(name), places)

    def symbols(self, defined: bool) -> set[str]:
        """Those that it defines, or else those that it cannot be loaded without."""
        return set(_native.library_symbols(self._file, defined))

    def variables(self) -> list[str]:
        """Those that it exports, and that no other file may define too."""
        return _native.library_variables(self._file)

    def targets(self) -> set[str]:
        """As nvcc names them: sm_90a for a cubin, and compute_80 for PTX."""
        return set(_native.library_targets(self._file))

    def set_run_path(self, entries: list[str]) -> None:
        """Rewrites the file in place. Raises ValueError, and changes nothing, if there is no room.

        The room is the old text, less any tail of it that another string shares.
        """
        patches = _native.run_path_patches(self._file, os.fsencode(":".join(entries)))
        with open(self.path, "r+b") as file:
            for offset, data in patches:
                file.seek(offset)
                file.write(data)
        self.raw_run_path = list(entries)
