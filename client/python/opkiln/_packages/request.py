"""What the user asked an installer for. The installer gets every word as it was typed.

Only a few of them matter here: where packages come from, since rebuilds and build tools must come
from there too; where they go; and which are named.
"""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from opkiln._packages import normal_name

_LONG_NAMES = {
    "-i": "--index-url",
    "-f": "--find-links",
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-t": "--target",
    "-C": "--config-settings",
    "-b": "--build-constraint",
    "-P": "--upgrade-package",
    "-p": "--python",
    "-w": "--wheel-dir",
    "-U": "--upgrade",
    "-I": "--ignore-installed",
    "-n": "--no-cache",
    "-v": "--verbose",
    "-q": "--quiet",
    "--requirements": "--requirement",
    "--constraints": "--constraint",
    "--build-constraints": "--build-constraint",
    "--config-setting": "--config-settings",
    "--no-cache-dir": "--no-cache",
    "--force-reinstall": "--reinstall",
    "--force": "--reinstall",
    "--extra-index": "--extra-index-url",
}
# Which packages there are to choose from. A package's recipe keeps these.
INDEX_OPTIONS = frozenset(
    """--index-url --extra-index-url --find-links --index --default-index --index-strategy
    --torch-backend --trusted-host --allow-insecure-host --no-index""".split()  # noqa: SIM905
)
_ACCESS_VALUES = """--proxy --cert --client-cert --keyring-provider --timeout --retries --cache-dir
    --exclude-newer --uploaded-prior-to --config-file --tls-ca-store --link-mode"""
_ACCESS_FLAGS = """--no-cache --offline --isolated --no-config --no-input --native-tls
    --system-certs --no-proxy-env"""
_ACCESS_OPTIONS = frozenset([*_ACCESS_VALUES.split(), *_ACCESS_FLAGS.split()])
_DESTINATION_VALUES = "--target --prefix --root"
_DESTINATION_FLAGS = "--user --break-system-packages --no-compile --compile-bytecode --quiet"
_DESTINATION_OPTIONS = frozenset([*_DESTINATION_VALUES.split(), *_DESTINATION_FLAGS.split()])
_OTHER_VALUES = """--requirement --constraint --build-constraint --editable --config-settings
    --config-settings-package --upgrade-package --reinstall-package --refresh-package --no-binary
    --only-binary --no-build-isolation-package --python --arch --wheel-dir --platform --abi
    --python-platform --python-version --implementation --upgrade-strategy --progress-bar --src
    --root-user-action --report --group --extra --log --exists-action --use-feature --overrides
    --use-deprecated --resolution --prerelease --color --directory --project --hash --timeline"""
_WITH_VALUES = frozenset(
    [*_ACCESS_VALUES.split(), *_DESTINATION_VALUES.split(), *_OTHER_VALUES.split()]
) | (INDEX_OPTIONS - {"--no-index"})
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[[^]]*\])?\s*($|[<>=!~@;(].*)")
_ARCHIVE = re.compile(r"\.(whl|zip|tar\.\w+|tgz)$")


class Word(NamedTuple):
    """An option with its value, or with no name an argument."""

    name: str
    value: str
    typed: tuple[str, ...]


def parse(arguments: Sequence[str]) -> Iterator[Word]:
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("-"):
            yield Word("", word, (word,))
            continue
        is_long = word.startswith("--")
        spelled, _, value = word.partition("=") if is_long else (word[:2], "", word[2:])
        name = _LONG_NAMES.get(spelled, spelled)
        if name in _WITH_VALUES and spelled == word and remaining:
            yield Word(name, remaining[0], (word, remaining.pop(0)))
        elif name in _WITH_VALUES or is_long:
            yield Word(name, value, (word,))
        else:
            remaining[:0] = [f"-{value}"] if value else []  # As in -qU.
            yield Word(name, "", (spelled,))


class Named(NamedTuple):
    """A requirement that has a name."""

    text: str
    hashes: list[str]


def _lines(place: str) -> list[str]:
    if re.match("https?://|file:", place):
        from urllib.request import urlopen

        data = urlopen(place, timeout=60).read()
    else:
        # A pipe can be read only once, and that must be by the installer.
        data = Path(place).read_bytes() if os.path.isfile(place) else b""
    # PowerShell's `pip freeze >` writes UTF-16.
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    text = re.sub(r"(^|\s)#.*", "", "\n".join(data.decode(encoding, "replace").splitlines()))
    text = re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), text)
    return [line.strip() for line in text.replace("\\\n", " ").splitlines() if line.strip()]


class Request:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.words = list(parse(arguments))
        self.named: dict[str, list[Named]] = {}
        self.constraints: dict[str, list[Named]] = {}
        # Those of its files. Installers rank them otherwise than the command line's.
        self.index_lines: list[str] = []
        self._files_read: set[str] = set()
        for word in self.words:
            self._take(word, "", self.named)

    def _take(self, word: Word, folder: str, into: dict[str, list[Named]]) -> None:
        if not word.name:
            self._name(word.value, [], into)
        elif word.name in ("--requirement", "--constraint"):
            place = word.value if "://" in word.value else os.path.join(folder, word.value)
            # The installer says what is wrong with a file.
            with contextlib.suppress(OSError, ValueError):
                self._read(place, into if word.name == "--requirement" else self.constraints)

    def _name(self, text: str, hashes: list[str], into: dict[str, list[Named]]) -> None:
        if "@" not in text and _ARCHIVE.search(text):
            name = re.split(r"-\d", os.path.basename(text))[0]
            into.setdefault(normal_name(name), []).append(Named(f"{name} @ {text}", hashes))
        elif found := _REQUIREMENT.fullmatch(text):
            into.setdefault(normal_name(found[1]), []).append(Named(text, hashes))

    def _read(self, place: str, into: dict[str, list[Named]]) -> None:
        if place in self._files_read:
            return
        self._files_read.add(place)
        folder = os.path.dirname(place)
        if place.endswith(".toml"):  # uv takes these. Only their requirement of torch matters.
            for text in re.findall(r"""["'](torch\s*[<>=!~][^"']*)""", "\n".join(_lines(place))):
                self._name(text, [], into)
            return
        for line in _lines(place):
            text, *options = re.split(r"(?:^|\s+)(?=-)", line, maxsplit=1)
            words = list(parse(shlex.split("".join(options))))
            self._name(text, [word.value for word in words if word.name == "--hash"], into)
            for word in words:
                if word.name in INDEX_OPTIONS:
                    places = [os.path.join(folder, word.value), word.value] if word.value else []
                    found = [Path(it).absolute().as_uri() for it in places if os.path.exists(it)]
                    self.index_lines.append(f"{word.name} {[*found, word.value][0]}".strip())
                self._take(word, folder, into)

    def has(self, *names: str) -> bool:
        return any(word.name in names for word in self.words)

    def values(self, name: str) -> list[str]:
        return [word.value for word in self.words if word.name == name]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def only(self, *names: str) -> list[str]:
        return [typed for word in self.words if word.name in names for typed in word.typed]

    def without(self, *names: str) -> list[str]:
        return [typed for word in self.words if word.name not in names for typed in word.typed]

    def source_options(self) -> list[str]:
        """With `index_lines`, they make another run of the installer use the same sources."""
        return self.only(*INDEX_OPTIONS, *_ACCESS_OPTIONS)

    def destination_options(self) -> list[str]:
        return self.only(*_DESTINATION_OPTIONS)

    def hashes(self, name: str) -> list[str]:
        lines = [*self.named.get(name, ()), *self.constraints.get(name, ())]
        return [digest for line in lines for digest in line.hashes]

    def names_another_torch(self, installed: str) -> bool:
        lines = [*self.named.get("torch", ()), *self.constraints.get("torch", ())]
        if not lines:
            return "torch" in self.values("--upgrade-package")
        if "torch" in self.named and (
            self.has("--upgrade", "--reinstall") or "torch" in self.values("--upgrade-package")
        ):
            return True
        if any("@" in line.text for line in lines):
            return True
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            wanted = [Requirement(line.text) for line in lines]
        except InvalidRequirement:
            return False
        applying = (each for each in wanted if each.marker is None or each.marker.evaluate())
        return not all(each.specifier.contains(installed, prereleases=True) for each in applying)
