"""Which of the store's wheels fit a source tree and a target, and what is wrong with the others."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from opkiln import _native
from opkiln._packages import variables
from opkiln._packages.fit import runs_on
from opkiln._packages.library import Library
from opkiln._packages.source import Source
from opkiln._packages.target import Target


def torch_identity(target: Target) -> str:
    torch = target.torch()
    if torch is None:
        return "none"
    parts = [f"CUDA {torch.cuda}" if torch.cuda else "", torch.commit[:12]]
    # conda's builds of one commit have another C++ ABI, and keep their libraries elsewhere.
    parts += ["conda"] if (torch.folder / "lib/libc10.so").is_symlink() else []
    return f"{torch.version} ({', '.join(filter(None, parts))})".replace(" ()", "")


def requirements_of(libraries: Sequence[Library]) -> dict[str, Any]:
    """Their part of a wheel's details."""
    return {
        "targets": sorted({target for each in libraries for target in each.targets()}),
        "glibc": max((each.glibc for each in libraries), default=0),
    }


def _number(version: str) -> int:
    major, minor = version.split(".")[:2]
    return int(major) * 1000 + int(minor)


def _major(target: str) -> str:
    return target.partition("_")[2].rstrip("af")[:-1]


def _covers(details: Mapping[str, Any], gpu: str, accepts_ptx: bool) -> bool:
    asked, code = details["gpus"], details["targets"]
    if gpu in asked or not code:
        return True
    ptx = [target for target in code if target.startswith("compute_")]
    if gpu.startswith("compute_"):
        return runs_on(ptx, gpu)
    # A setup.py may leave out a whole generation's kernels unless it is asked for them.
    has_generation = not asked or _major(gpu) in map(_major, asked)
    cubins = [it for it in code if it not in ptx and (gpu[-1].isdigit() or it == gpu)]
    has_ptx = accepts_ptx or runs_on([it for it in asked if it.startswith("compute_")], gpu)
    return (has_generation and runs_on(cubins, gpu)) or (has_ptx and runs_on(ptx, gpu))


class StoredWheels:
    """Those of one source tree."""

    def __init__(self, source: Source, target: Target, values: Mapping[str, str]) -> None:
        self._source, self._target, self._values = source, target, values
        settings = json.dumps(source.settings, sort_keys=True)
        self.key = {
            "source": source.digest or "",
            "settings": hashlib.sha256(settings.encode()).hexdigest(),
            "torch": torch_identity(target) if source.depends_on_torch else "none",
            "python": target.environment.abi,
        }

    def variable_digests(self, read: Iterable[str]) -> dict[str, str]:
        names = variables.relevant_names(self._source, self._values, read)
        prefix, values = self._target.environment.prefix, dict(self._values)
        if variables.FIRST_GPU in names:
            values[variables.FIRST_GPU] = str(self._target.shown_gpus[:1])
        return variables.digests(names, values, prefix, self.key["source"])

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """Empty if it fits."""
        key, details, found = record["key"], record["details"], []
        if key["source"] != self.key["source"]:
            found.append(f"it is of other source files, of version {details['version']}")
        else:
            for name, now in self.variable_digests(details["variables"]).items():
                if now != (then := details["variables"].get(name, "")):
                    state = (
                        "had another value" if now and then else "was set" if then else "was unset"
                    )
                    is_gpu = name == variables.FIRST_GPU
                    found.append("it was fitted to another GPU" if is_gpu else f"{name} {state}")
        if key["settings"] != self.key["settings"]:
            found.append("its config settings differ")
        for part in ("torch", "python"):
            if key[part] != self.key[part]:
                found.append(f"it is for {part} {key[part]}, not {self.key[part]}")
        return found + self._unmet_requirements(details)

    def _unmet_requirements(self, details: Mapping[str, Any]) -> list[str]:
        found = []
        if details["targets"]:
            # A driver can compile PTX for a newer GPU, but a build of its own serves that better.
            accepts_ptx = bool(_native.switches()["no_compile"])
            wanted, built = self._target.gpus, " ".join(details["gpus"] or details["targets"])
            if lacking := [gpu for gpu in wanted if not _covers(details, gpu, accepts_ptx)]:
                found.append(f"it is for the GPUs {built}, not {' '.join(lacking)}")
            elif details["gpus"] and not wanted:
                found.append(f"it is only for the GPUs {built}, and --arch does not name yours")
        glibc = str(os.confstr("CS_GNU_LIBC_VERSION")).split()[1]
        if details["glibc"] > _number(glibc):
            needed = f"{details['glibc'] // 1000}.{details['glibc'] % 1000}"
            found.append(f"it needs glibc {needed}, and this system has {glibc}")
        if features := sorted(set(details["cpu_features"]) - set(_native.cpu_features())):
            found.append(f"it needs a CPU with {' '.join(features)}")
        return found

    def fitting(self, everywhere: bool) -> list[dict[str, Any]]:
        records = _native.find_wheels(self.key, everywhere) if self._source.digest else []
        return [record for record in records if not self.differences(record)]

    def first_fitting(self) -> dict[str, Any] | None:
        return next(iter(self.fitting(everywhere=False) or self.fitting(everywhere=True)), None)

    def describe_nearest(self) -> str | None:
        records: Sequence[dict[str, Any]] = _native.wheels_named(self._source.name)
        if self._source.digest:
            records = [*_native.find_wheels(self.key, True), *records]
        if not records:
            return None

        def distance(record: dict[str, Any]) -> list[int]:
            others = [record["key"][part] != self.key[part] for part in self.key]
            return [others[0], sum(others), len(self.differences(record))]

        nearest = min(records, key=distance)
        place = "local" if nearest["is_local"] else "remote"
        reasons = "; ".join(self.differences(nearest)) or "it does not load here"
        return f"the {place} cache's nearest wheel of {self._source.name} does not fit: {reasons}"

    def fetch(self, record: Mapping[str, Any]) -> Path | None:
        stored = _native.fetch_wheel(self.key, record["digest"])
        if stored is None:
            return None
        # An installer goes by the name.
        wheel = self._target.new_folder("stored") / Path(record["details"]["file_name"]).name
        return Path(shutil.move(stored, wheel))
