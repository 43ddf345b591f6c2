"""A project's source tree, as far as it can be known without running any of its code."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, Iterator, Mapping

from opkiln._packages import normal_name
from opkiln._packages.installed import fields, requirement_name
from opkiln._system.toml import read_toml

_NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".rs", ".f90", ".hip")
_READ_BY_BUILDS = (*_NATIVE, ".h", ".hpp", ".cuh", ".inc", ".inl", ".py", ".cmake", ".a", ".o")
_SCRIPT = re.compile(
    r"(.*/)?(CMakeLists\.txt|[^/]*\.cmake|Makefile|meson\.build|build\.rs)"
    r"|pyproject\.toml|setup\.cfg|[^/]*(setup|build)[^/]*\.(py|sh)"
    r"|([^/]*/)?(?!test)[^/]*(setup|build|tools)[^/]*/[^/]*\.(py|sh)"
)
_BUILD_PRODUCT = re.compile(r"(lib|temp|bdist)\.linux-.*")
_IMPORTS_TORCH = re.compile(
    r"""^\s*(import [\w., ]*\btorch\b|from torch\b)|import_*(module)?\(["']torch|_package\(Torch""",
    re.M,
)
# A larger folder holds more than a project, and reading it would cost more than it saves.
_MOST_FILES, _MOST_BYTES = 100_000, 2 << 30


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _git(folder: Path, *arguments: str) -> str:
    """Nothing, if the folder is no checkout or there is no git."""
    command = ["git", "-C", str(folder), *arguments]
    has_git = shutil.which("git")
    return os.fsdecode(subprocess.run(command, capture_output=True).stdout) if has_git else ""


def _is_made_by_tools(parent: str, name: str) -> bool:
    if name in (".git", ".eggs", "__pycache__", "_skbuild") or name.endswith(".egg-info"):
        return True
    if os.path.basename(parent) == "build" and _BUILD_PRODUCT.fullmatch(name):
        return True
    marks = ("pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG")
    return any(os.path.exists(os.path.join(parent, name, mark)) for mark in marks)


def _walk(root: Path) -> Iterator[str]:
    """Level by level, so that a project's sources come before the files of a data set in it."""
    folders, seen = [""], set()
    for folder in folders:
        if (real := os.path.realpath(root / folder)) in seen or not os.access(real, os.R_OK):
            continue
        seen.add(real)
        for entry in list(os.scandir(root / folder)):
            if entry.is_dir() and not _is_made_by_tools(str(root / folder), entry.name):
                folders.append(f"{folder}{entry.name}/")
            elif not entry.is_dir() and entry.name != ".git":
                yield folder + entry.name


class Source:
    def __init__(
        self,
        project: str,
        settings: Mapping[str, Any],
        variables: Mapping[str, str],
        is_editable: bool,
        is_downloaded: bool,
    ) -> None:
        self.project = Path(project)
        self.settings = dict(settings)
        self.variables = dict(variables)  # Those that the installer sets for this one build.
        self.is_editable = is_editable
        self._pkg_info = _text(self.project / "PKG-INFO")
        # A release, which the whole team may have. All else may be somebody's unfinished work.
        self.is_sdist = is_downloaded and bool(self._pkg_info)
        self.is_sdist &= not (self.project / ".git").exists()
        self.pyproject = read_toml(self.project / "pyproject.toml")
        self.setup_py = _text(self.project / "setup.py")

    @functools.cached_property
    def name(self) -> str:
        """A guess, where only its setup.py knows."""
        stated = [*fields(self._pkg_info, "Name"), self.pyproject.get("project", {}).get("name")]
        found = re.findall(r"""\b(?:name|\w*NAME) *= *["']([\w.-]+)["']""", self.setup_py)
        last_call = re.findall(r"""setup\(\s*name *= *["']([\w.-]+)["']""", self.setup_py)
        return normal_name(next(filter(None, [*stated, *last_call, *found, self.project.name])))

    @functools.cached_property
    def root(self) -> Path:
        """The repository's, since a project in a subdirectory may build sources from above it."""
        if self.is_sdist or not _git(self.project, "ls-files", "setup.py", "pyproject.toml"):
            return self.project
        return Path(_git(self.project, "rev-parse", "--show-toplevel").rstrip("\n"))

    @functools.cached_property
    def files(self) -> list[str]:
        """Of a checkout, those that git does not ignore, and those that a build might read."""
        files = list(itertools.islice(_walk(self.root), _MOST_FILES))
        if self.is_sdist:
            return sorted(files)
        listed = set(_git(self.root, "ls-files", "-coz", "--exclude-standard").split("\0")) - {""}
        if len(files) == _MOST_FILES:
            return sorted({*files, *listed})
        submodules = tuple(f"{it.rstrip('/')}/" for it in listed if (self.root / it).is_dir())

        def is_kept(file: str) -> bool:
            is_listed = not listed or file in listed or file.startswith(submodules)
            return file.endswith(_READ_BY_BUILDS) or (is_listed and not file.endswith(".whl"))

        return sorted(filter(is_kept, files))

    def has_files(self, *endings: str) -> bool:
        return any(file.endswith(endings) for file in self.files)

    @property
    def is_native(self) -> bool:
        return self.has_files(*_NATIVE)

    @functools.cached_property
    def scripts(self) -> str:
        """The text of the files that drive its build."""
        start = os.path.relpath(self.project, self.root) + "/"
        within = (file[len(start) :] for file in self.files if file.startswith(start))
        names = self.files if self.root == self.project else within
        return "\n".join(_text(self.project / name) for name in names if _SCRIPT.fullmatch(name))

    @property
    def build_system(self) -> dict[str, Any]:
        legacy = {"requires": ["setuptools"], "build-backend": "setuptools.build_meta:__legacy__"}
        return {**legacy, **self.pyproject.get("build-system", {})}

    @property
    def declared_torch(self) -> str | None:
        required = self.build_system["requires"]
        return next((each for each in required if requirement_name(each) == "torch"), None)

    @functools.cached_property
    def depends_on_torch(self) -> bool:
        imports = self.declared_torch or _IMPORTS_TORCH.search(self.scripts)
        return bool(imports or (self.is_native and "torch" in self.scripts.lower()))

    @property
    def may_use_cuda(self) -> bool:
        return self.is_native and bool(re.search("cuda|nvcc|cpp_extension", self.scripts, re.I))

    def _hash_files(self) -> dict[str, str] | None:
        if len(self.files) >= _MOST_FILES:
            return None
        paths = {file: self.root / file for file in self.files}
        sizes = {file: path.stat().st_size for file, path in paths.items() if path.is_file()}
        if sum(sizes.values()) > _MOST_BYTES:
            return None
        return {file: hashlib.sha256(paths[file].read_bytes()).hexdigest() for file in sizes}

    @functools.cached_property
    def file_digests(self) -> dict[str, str] | None:
        """None for a tree whose wheels are not worth storing, or that cannot be read whole."""
        try:
            is_stored = not self.is_editable and (self.is_sdist or self.is_native)
            return self._hash_files() if is_stored else None
        except OSError:
            return None

    @functools.cached_property
    def digest(self) -> str | None:
        if self.file_digests is None:
            return None
        # Many projects put their commit or tag into their version.
        uses_git = not self.is_sdist and re.search(r"\bgit\b|scm|vcs|versioneer", self.scripts)
        describe = ["describe", "--tags", "--always", "--long", "--abbrev=40"]
        commit = _git(self.root, *describe) if uses_git else ""
        whole = [self.file_digests, os.path.relpath(self.project, self.root), commit]
        return hashlib.sha256(json.dumps(whole).encode()).hexdigest()

    def has_changed(self) -> bool:
        """Whether a file that `digest` covers has been edited since."""
        try:
            return self._hash_files() != self.file_digests
        except OSError:
            return True

    def copy_to(self, folder: Path) -> Path:
        def ignored(parent: str, names: list[str]) -> list[str]:
            made = (name for name in names if _is_made_by_tools(parent, name))
            return [name for name in made if not name.endswith(".egg-info")]

        return Path(shutil.copytree(self.project, folder, symlinks=True, ignore=ignored))

    def remove_earlier_objects(self) -> None:
        """setuptools and ninja go by dates, and would keep what they built for another torch."""
        for folder in self.project.glob("build/*"):
            if _BUILD_PRODUCT.fullmatch(folder.name):
                shutil.rmtree(folder)

    @property
    def has_static_metadata(self) -> bool:
        version = "".join(fields(self._pkg_info, "Metadata-Version")).split(".")
        is_recent = all(map(str.isdigit, version)) and list(map(int, version)) >= [2, 2]
        dynamic = {field.lower() for field in fields(self._pkg_info, "Dynamic")}
        return self.is_sdist and is_recent and not dynamic & {"requires-dist", "version"}

    def with_listed_version(self, metadata: str) -> str:
        """pip discards an sdist whose build adds a label such as +cu130 to its version."""
        listed = "".join(fields(self._pkg_info, "Version")[:1]) if self.is_sdist else ""
        labelled = rf"^Version: {re.escape(listed)}\+.*"
        return re.sub(labelled, f"Version: {listed}", metadata, count=1, flags=re.M)

    def stated_metadata(self) -> str | None:
        """What an sdist's maker saw. Its bound on torch may be just that machine's, so it goes."""
        if self.has_static_metadata or not self.is_sdist:
            return self._pkg_info if self.is_sdist else None
        from importlib.metadata import PathDistribution

        required = fields(self._pkg_info, "Requires-Dist")
        for info in [*self.project.glob("*.egg-info"), *self.project.glob("*/*.egg-info")][:1]:
            required = required or PathDistribution(info).requires or []
        kept = ("Name", "Version", "Requires-Python", "Provides-Extra")
        lines = [f"{name}: {value}" for name in kept for value in fields(self._pkg_info, name)]
        for each in required:
            lines.append(f"Requires-Dist: {re.sub(r'^torch *[<>=!~(][^;]*', 'torch', each)}")
        return "\n".join(["Metadata-Version: 2.1", *lines, ""])
