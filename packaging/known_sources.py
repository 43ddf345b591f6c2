"""Writes the digests of the upstream sources that opkiln's stand-ins may replace.

    .venv/bin/python packaging/known_sources.py --deepspeed PATH... --colossalai PATH... \\
        --megatron PATH...

Each path is an sdist, or a git clone, whose tags and main branch count. The digests are added to
those in the table, which has every sdist of deepspeed and colossalai, and these repositories:
deepspeedai/DeepSpeed, hpcaitech/ColossalAI, and for --megatron NVIDIA/Megatron-LM, NVIDIA/apex,
deepspeedai/Megatron-DeepSpeed and facebookresearch/metaseq.

Before you add a release, read how its kernels differ from the last, and add it to
tests/frameworks/test_releases.py.
"""

from __future__ import annotations

import argparse
import importlib
import re
import subprocess
import tarfile
import textwrap
from pathlib import Path
from typing import Callable

from opkiln._frameworks import recognition

ENDINGS = (".cpp", ".cu", ".cuh", ".h", ".hpp")
STAND_INS = {
    "deepspeed": ("deepspeed.",),
    "colossalai": ("colossalai.", "softmax."),
    "megatron": ("softmax.", "weight_gradient"),
}


def files_in(path: Path) -> tuple[list[str], Callable[[str], bytes]]:
    """Every version of every C++ file, and a function that reads one."""
    if path.is_file():
        with tarfile.open(path) as archive:
            wanted = (it for it in archive if it.isfile() and it.name.endswith(ENDINGS))
            texts = {it.name: archive.extractfile(it).read() for it in wanted}
        return list(texts), texts.__getitem__

    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", "-C", path, *arguments])

    log = git("log", "HEAD", "--tags", "-m", "--raw", "--no-abbrev", "--no-renames", "--format=")
    versions = set(re.findall(r"(\w+) [AM]\t(.*)", log.decode()))
    files = [f"{blob}/{name}" for blob, name in versions if name.endswith(ENDINGS)]
    return files, lambda file: git("cat-file", "blob", file.partition("/")[0])


def missing_functions(stand_in: str, text: bytes) -> list[str]:
    """What a file gives to pybind11 and the stand-in lacks. ZenFlow gets DeepSpeed's own op."""
    module = importlib.import_module(f"opkiln._frameworks.{stand_in}")
    owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
    names = re.findall(r'\.def\(\s*"(?!zenflow_)(\w+)"', text.decode(errors="replace"))
    return [name for name in names if not any(hasattr(owner, name) for owner in owners)]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for project in STAND_INS:
        parser.add_argument(f"--{project}", nargs="+", type=Path, default=[])
    table = {stand_in: set(recognition.known_digests(stand_in)) for stand_in in recognition.SOURCES}
    for project, paths in vars(parser.parse_args()).items():
        for files, read in map(files_in, paths):
            for stand_in in (name for name in table if name.startswith(STAND_INS[project])):
                sources = recognition.sources_among(files, stand_in)
                for file, text in recognition.with_headers(sources, files, read).items():
                    if missing := missing_functions(stand_in, text):
                        print(f"left out {file}: {stand_in} lacks {', '.join(missing)}")
                    else:
                        table[stand_in].add(recognition.digest(text))
    rows = (
        f"{stand_in} {row}\n"
        for stand_in, digests in table.items()
        for row in textwrap.wrap(" ".join(sorted(digests)), 140)
    )
    recognition.TABLE.write_text("".join(rows))


if __name__ == "__main__":
    main()
