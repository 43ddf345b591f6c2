"""How an installed package was made, which stays in its metadata for `opkiln repair`."""

from __future__ import annotations

import csv
import json
import os
import re
from typing import Any, Mapping

from opkiln._packages import wheel_file
from opkiln._packages.installed import Distribution
from opkiln._packages.request import INDEX_OPTIONS, Request
from opkiln._system.messages import UserError

_FILE = "opkiln_recipe.json"
_VERSION = 1
_INDEX_VARIABLE = re.compile(
    r"(PIP|UV)_((EXTRA_)?INDEX_URL|(DEFAULT_|NO_)?INDEX|FIND_LINKS|INDEX_STRATEGY|TORCH_BACKEND)"
)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def _lasting(value: str) -> str:
    """A folder may have been named from where the command ran."""
    return os.path.abspath(value) if value and os.path.exists(value) else without_credentials(value)


def edit_record(distribution: Distribution, rows: Mapping[str, str]) -> None:
    """Gives some paths other rows, or with an empty one none."""
    record, draft = distribution.info / "RECORD", distribution.info / "RECORD.draft"
    listed = filter(None, distribution.read("RECORD").splitlines())
    kept = [f"{row}\n" for row in listed if next(csv.reader([row]))[0] not in rows]
    draft.write_text("".join([*kept, *rows.values()]), "utf-8")
    draft.replace(record)  # It may be a link into an installer's cache.


def edit_metadata(distribution: Distribution, texts: Mapping[str, str | None]) -> None:
    """Writes files of its .dist-info folder, or with None removes them, and lists them."""
    info, rows = distribution.info, {}
    for name, text in texts.items():
        listed = f"{info.name}/{name}"
        (info / name).unlink(missing_ok=True)
        if text is not None:
            (info / name).write_text(text, "utf-8")
        rows[listed] = "" if text is None else wheel_file.record_row(listed, info / name)
    edit_record(distribution, rows)


def write(
    distribution: Distribution,
    build: Mapping[str, Any],
    request: Request,
    variables: Mapping[str, str],
) -> None:
    """`build` is empty for a wheel from an index."""
    recipe = {
        "version": _VERSION,
        "index_options": [
            f"{word.name}={_lasting(word.value)}" if word.value else word.name
            for word in request.words
            if word.name in INDEX_OPTIONS
        ],
        "index_lines": list(map(without_credentials, request.index_lines)),
        "index_variables": {
            name: " ".join(map(_lasting, value.split()))
            for name, value in variables.items()
            if _INDEX_VARIABLE.fullmatch(name)
        },
        **build,
    }
    edit_metadata(distribution, {_FILE: json.dumps(recipe, indent=1, sort_keys=True)})


def read(distribution: Distribution) -> dict[str, Any]:
    """Empty for a package that opkiln did not install."""
    try:
        recipe = dict(json.loads(distribution.read(_FILE) or "{}"))
    except (ValueError, TypeError):
        return {}
    if recipe.get("version", _VERSION) != _VERSION:
        raise UserError(f"a newer opkiln installed {distribution.name}. Upgrade opkiln.")
    return recipe
