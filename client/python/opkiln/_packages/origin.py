"""Asks for a package's own source, and never for another's that only shares its name."""

from __future__ import annotations

import filecmp
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

from opkiln._packages.installed import Distribution, path_of_url
from opkiln._packages.target import Target
from opkiln._system.messages import UserError

if TYPE_CHECKING:
    from opkiln._packages.source import Source

# As in 2.8.3+cu12torch2.4cxx11abiFALSE. Any other label may mark somebody's fork.
_LABEL_OF_A_BUILD = re.compile(r"(cu(da)?|torch|pt|cpu|rocm|cxx11abi(true|false)|[\d._-])*", re.I)


class Origin(NamedTuple):
    arguments: list[str]
    # Raises UserError if the source that the installer has found is not the package's.
    verify: Callable[[Source], None] = lambda _: None
    is_from_index: bool = False


def release_of(version: str) -> str:
    public, _, label = version.partition("+")
    return public if _LABEL_OF_A_BUILD.fullmatch(label) else version


def _refusal(name: str, version: str, reason: str) -> UserError:
    return UserError(
        f"the index's source of {name} {release_of(version)} {reason}, so it may be another's."
        " Name the right source, as in `opkiln install --force-reinstall --no-deps FOLDER_OR_URL`."
    )


def _same_python_files(name: str, version: str, files: Sequence[Path]) -> Callable[[Source], None]:
    def verify(source: Source) -> None:
        theirs: dict[str, list[Path]] = {}
        for path in source.files:
            theirs.setdefault(Path(path).name, []).append(source.root / path)
        # Builds write their version and their settings into files such as these.
        ours = [it for it in files if not re.search("version|build|config|_pb2", it.name)]
        ours = [it for it in ours if it.is_file()]
        same = [
            file
            for file in ours
            if any(filecmp.cmp(file, other, shallow=False) for other in theirs.get(file.name, ()))
        ]
        edited = [
            file
            for file in set(ours) - set(same)
            if any(it.parent.name == file.parent.name for it in theirs.get(file.name, ()))
        ]
        if edited or 2 * len(same) < len(ours):
            file = min(edited or set(ours) - set(same))
            raise _refusal(name, version, f"has no {file.parent.name}/{file.name} like this one's")

    return verify


def in_index(
    target: Target, name: str, version: str, python_files: Sequence[Path] | None = None
) -> Origin:
    """With `python_files`, nothing says that the package came from this index. They must agree."""
    wanted = [f"{name}=={release_of(version)}"]
    if hashes := [f"--hash={digest}" for digest in target.request.hashes(name)]:
        wanted = ["-r", target.write_list([" ".join([*wanted, *hashes])])]
    arguments = ["--no-binary", name, *wanted, *target.request.only("--require-hashes")]
    if python_files is None:
        return Origin(arguments, is_from_index=True)
    return Origin(arguments, _same_python_files(name, version, python_files), True)


def _in_recipe(target: Target, package: Distribution, recipe: Mapping[str, Any]) -> Origin:
    def verify(source: Source) -> None:
        if recipe.get("source") not in (None, source.digest):
            raise _refusal(package.name, package.version, "is not what this was built from")

    return in_index(target, package.name, package.version)._replace(verify=verify)


def of_installed(target: Target, package: Distribution, recipe: Mapping[str, Any]) -> Origin:
    origin, name = package.origin, package.name
    url = origin.get("url", "")
    within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if vcs := origin.get("vcs_info"):
        return Origin([f"{vcs['vcs']}+{url}@{vcs['commit_id']}{within}"])
    is_wheel = url.partition("#")[0].endswith(".whl")
    if url and not is_wheel:
        if url.startswith("file:") and not path_of_url(url).exists():
            raise UserError(f"its source was {path_of_url(url)}, which is gone. Install it anew.")
        return Origin(["--editable", url] if package.is_editable else [url + within])
    if recipe and not url:
        return _in_recipe(target, package, recipe)
    if url:
        require_release(name, package.version, url)
    if package.read("INSTALLER").strip() == "conda":
        raise UserError("conda installed it. Have conda install a build for this torch.")
    python_files = [file for file in package.recorded_files(".py") if file.suffix == ".py"]
    return in_index(target, name, package.version, python_files)


def require_release(name: str, version: str, url: str) -> None:
    """A wheel that was given as a file is taken for a release only if it is labelled as a build."""
    if release_of(version) == version:
        raise UserError(
            f"{name} {version} is from {url.rpartition('/')[2]}, and nothing says where its source"
            " is. Name that, as in `opkiln install --force-reinstall --no-deps FOLDER_OR_URL`."
        )
