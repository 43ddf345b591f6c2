"""Runs an installer whose source builds are answered here, and what it comes to."""

from __future__ import annotations

import abc
import contextlib
import json
import os
import select
import socket
import struct
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from opkiln._packages import normal_name, wheel_file
from opkiln._packages.installed import fields
from opkiln._packages.target import Target
from opkiln._packages.transaction import Change
from opkiln._system.messages import UserError

if TYPE_CHECKING:
    from opkiln._packages.source import Source

# A config setting of ours, which keeps uv from using or overwriting what it has cached.
OWN_SETTING = "opkiln-install"
_ADDED_BY_INSTALLERS = ("_", "PIP_", "UV", "PEP517", "PYTHON", "PATH", "VIRTUAL_ENV", "CLICOLOR")


class Incoming(NamedTuple):
    """A package that the installer would install."""

    name: str
    metadata: str
    url: str | None  # If it is from no index.
    source: Source | None  # If it has no wheel yet.
    has_local_tag: bool

    @property
    def version(self) -> str:
        return fields(self.metadata, "Version")[0]


class Conflict(Exception):
    """The installer has met a release that does not accept the torch which is kept."""

    def __init__(self, name: str, version: str, wanted: str, is_wheel: bool) -> None:
        self.name, self.version, self.wanted, self.is_wheel = name, version, wanted, is_wheel


class ResolutionError(UserError):
    pass


class Job(NamedTuple):
    """One run of the installer."""

    arguments: Sequence[str]
    kept_torch: str = ""
    accepted_conflicts: Sequence[str] = ()  # It may look at older releases of these.
    is_quiet: bool = False


class Resolution(abc.ABC):
    incoming: list[Incoming]
    site: str  # Where most of it goes.

    @abc.abstractmethod
    def unpack(self, package: Incoming, is_wanted: Callable[[str], object]) -> list[Path]:
        """Puts those files of a wheel from an index into `unpacked()`, and returns them."""

    @abc.abstractmethod
    def unpacked(self) -> Path:
        """A folder in which all wheels from indexes can be imported."""

    @abc.abstractmethod
    def changes(self, wheels: Mapping[str, Path | None]) -> list[Change]:
        """`wheels` has those of the sources, and None for a package that another run installs."""

    @abc.abstractmethod
    def install(self, wheels: Mapping[str, Path | None], heartbeat: Callable[[], None]) -> None: ...


class Server(contextlib.ExitStack):
    """Answers the scripts that run inside an installer and in place of its build backends."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        super().__init__()
        name = f"opkiln-install-{os.urandom(16).hex()}"
        self.variables = {**variables, "_OPKILN_INSTALL_SOCKET": name}
        self._socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.bind(f"\0{name}")
        self._socket.listen(1024)

    def questions(
        self, process: subprocess.Popen[bytes], tick: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[dict[str, Any], Callable[[Any], None]]]:
        """Each with a function that answers it, until the process ends."""
        while process.poll() is None:
            tick()
            if not select.select([self._socket], [], [], 0.01)[0]:
                continue
            connection = self.enter_context(self._socket.accept()[0])
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", peer)[1] == os.getuid():
                with connection.makefile("rb") as stream:
                    question = json.loads(stream.read())

                def answer(value: Any, connection: socket.socket = connection) -> None:
                    with connection:
                        connection.sendall(json.dumps(value).encode())

                yield question, answer

    def source_of(self, question: Mapping[str, Any], target: Target) -> Source:
        from opkiln._packages.source import Source

        added = {
            name: value
            for name, value in question["variables"].items()
            if self.variables.get(name) != value and not name.startswith(_ADDED_BY_INSTALLERS)
        }
        added.pop("LC_CTYPE", None)
        settings = {key: it for key, it in question["settings"].items() if key != OWN_SETTING}
        project = question["project"]
        is_downloaded = project.startswith(f"{target.work}/") or "/sdists-v" in project
        return Source(project, settings, added, question["is_editable"], is_downloaded)


class Placeholders:
    """Lets an installer finish resolving before anything is built."""

    def __init__(self, target: Target, metadata_of: Callable[[Source], str]) -> None:
        self.sources: dict[str, Source] = {}
        self._target, self._metadata_of = target, metadata_of
        self._known: dict[str, Source] = {}

    def answer(self, question: Mapping[str, Any], server: Server) -> str:
        identity = json.dumps([question[key] for key in ("project", "settings", "is_editable")])
        if identity not in self._known:
            self._known[identity] = server.source_of(question, self._target)
        source, folder = self._known[identity], Path(question["folder"])
        metadata = self._metadata_of(source)
        if not self._target.installer.uv:
            metadata = source.with_listed_version(metadata)
        if question["event"] == "metadata":
            return wheel_file.write_metadata(metadata, folder).name
        source.name = normal_name(fields(metadata, "Name")[0])
        self.sources[source.name] = source
        return wheel_file.write_placeholder(metadata, folder, self._target.new_folder("empty")).name
