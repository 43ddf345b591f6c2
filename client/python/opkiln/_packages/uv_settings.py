"""What a uv project's own settings mean for an install."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from opkiln._packages import normal_name
from opkiln._system.toml import read_toml

_EXTRA = "extra-build-dependencies"


def _settings_with_extra_dependencies() -> tuple[Path, dict[str, Any]]:
    """Those that uv takes in this folder, if they have that table."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / "uv.toml", folder / "pyproject.toml"):
            text = file.read_text("utf-8", "replace") if file.is_file() else None
            if text is not None and (file.name == "uv.toml" or "tool.uv" in text):
                table = read_toml(file) if _EXTRA in text else {}
                in_pyproject = table.get("tool", {}).get("uv", {})
                return folder, table if file.name == "uv.toml" else in_pyproject
    return Path(), {}


def extra_build_dependencies(package: str) -> list[str]:
    """uv gives these only to the builds that it isolates."""
    table = _settings_with_extra_dependencies()[1].get(_EXTRA, {})
    listed = [each for name in table if normal_name(name) == package for each in table[name]]
    return [each if isinstance(each, str) else each["requirement"] for each in listed]


def _toml(value: Any, folder: Path, key: str = "") -> str:
    if isinstance(value, dict):
        pairs = (f"{json.dumps(name)} = {_toml(it, folder, name)}" for name, it in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_toml(each, folder, key) for each in value)}]"
    is_path = key.endswith(("url", "links", "dir")) and "://" not in str(value)
    return json.dumps(str(folder / value) if is_path else value, ensure_ascii=False, default=str)


def options_without_match_runtime(scratch: Path) -> list[str]:
    """uv refuses that setting unless torch is among what it resolves. Our builds do without it."""
    folder, table = _settings_with_extra_dependencies()
    if _EXTRA not in table:
        return []
    kept = {
        key: value for key, value in table.items() if key not in (_EXTRA, "workspace", "sources")
    }
    (scratch / "pyproject.toml").write_text(f"tool.uv = {_toml(kept, folder)}\n", "utf-8")
    return ["--project", str(scratch)]
