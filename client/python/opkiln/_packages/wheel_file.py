"""Reads and writes wheels."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Callable, Mapping

from opkiln._packages.installed import fields, files_under

_CHUNK = 1 << 20
_EARLIEST_DATE = (1980, 1, 1, 0, 0, 0)


def _info_folder(archive: zipfile.ZipFile) -> str:
    names = (re.fullmatch(r"([^/]+\.dist-info)/METADATA", name) for name in archive.namelist())
    return next(found[1] for found in names if found)


def read(wheel: Path, name: str) -> str:
    """A file of its .dist-info folder, or nothing."""
    with zipfile.ZipFile(wheel) as archive:
        path = f"{_info_folder(archive)}/{name}"
        return archive.read(path).decode(errors="replace") if path in archive.NameToInfo else ""


def members(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return [name for name in archive.namelist() if not name.endswith("/")]


def installed_files(wheel: Path, scheme: Mapping[str, str]) -> list[Path]:
    """Where an installer will put its files and scripts."""
    is_pure = "".join(fields(read(wheel, "WHEEL"), "Root-Is-Purelib")).lower() == "true"
    files = []
    for name in members(wheel):
        data = re.fullmatch(r"[^/]+\.data/(\w+)/(.*)", name)
        key, path = data.groups() if data else ("purelib" if is_pure else "platlib", name)
        files.append(Path(os.path.normpath(os.path.join(scheme.get(key, scheme["data"]), path))))
    sections = re.findall(
        r"^\[(?:console|gui)_scripts\](.*?)(?=^\[|\Z)", read(wheel, "entry_points.txt"), re.M | re.S
    )
    commands = re.findall(r"^\s*([^\s=]+)\s*=", "".join(sections), re.M)
    return files + [Path(scheme["scripts"], name) for name in commands]


def importable_path(member: str) -> str:
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member)


def unpack(
    wheel: Path,
    folder: Path,
    is_wanted: Callable[[str], object] = bool,
    as_installed: bool = True,
) -> Path:
    """With `as_installed`, its modules are all at the top of the folder, as in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if not member.is_dir() and is_wanted(member.filename):
                if as_installed:
                    member.filename = importable_path(member.filename)
                # Wheels that share a folder may be unpacked side by side.
                (folder / member.filename.replace("..", "").lstrip("/")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path = archive.extract(member, folder)
                os.chmod(path, 0o755 if member.external_attr >> 16 & 0o100 else 0o644)
    return folder


def record_row(name: str, path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    encoded = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    row = io.StringIO()
    csv.writer(row, lineterminator="\n").writerow([name, f"sha256={encoded}", path.stat().st_size])
    return row.getvalue()


def pack(folder: Path, wheel: Path) -> Path:
    """Without compression, since the store does that better, and installers then unpack faster."""
    (info,) = folder.glob("*.dist-info")
    files = {str(path.relative_to(folder)): path for path in sorted(files_under(folder))}
    record = f"{info.name}/RECORD"
    files.pop(record, None)
    rows = "".join(record_row(name, path) for name, path in files.items())
    (folder / record).write_text(f"{rows}{record},,\n", "utf-8")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, path in {**files, record: folder / record}.items():
            member = zipfile.ZipInfo.from_file(path, name)
            member.date_time = _EARLIEST_DATE
            with path.open("rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target, _CHUNK)
    return wheel


def write_compressed(wheel: Path, folder: Path) -> Path:
    """The file appears whole or not at all."""
    draft = folder / f".{wheel.name}.{os.getpid()}"
    try:
        with zipfile.ZipFile(wheel) as theirs, zipfile.ZipFile(draft, "w") as ours:
            for member in theirs.infolist():
                with theirs.open(member) as source:
                    member.compress_type = zipfile.ZIP_DEFLATED
                    with ours.open(member, "w") as target:
                        shutil.copyfileobj(source, target, _CHUNK)
        return draft.replace(folder / wheel.name)
    finally:
        draft.unlink(missing_ok=True)


def write_metadata(metadata: str, folder: Path) -> Path:
    name, version = fields(metadata, "Name")[0], fields(metadata, "Version")[0]
    info = folder / f"{re.sub(r'[-_.]+', '_', name)}-{version.replace('-', '_')}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(metadata, "utf-8")
    return info


def write_placeholder(metadata: str, folder: Path, scratch: Path) -> Path:
    """An empty wheel, which an installer resolves with until the real one is there."""
    info = write_metadata(metadata, scratch)
    (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return pack(scratch, folder / f"{info.stem}-py3-none-any.whl")
