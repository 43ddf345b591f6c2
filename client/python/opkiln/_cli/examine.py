"""Python's part of `opkiln doctor`. Its last line of output is the report, in JSON."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import runpy
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, Iterator

from opkiln._frameworks import deepspeed
from opkiln._hooks import finder
from opkiln._packages.fit import examine_packages
from opkiln._packages.loading import fault_in_child, import_file

_APEX_NEEDS = ("amp_C", "fused_layer_norm_cuda")
_EARLY_COLOSSALAI = ("cpu_adam", "colossal_C", "colossal_layer_norm_cuda")
_COVERED = {
    *finder.CPU_MODULES,
    *finder.GPU_MODULES,
    *(module for _, module in deepspeed.OPS.values()),
}


def _top_level_file(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _binaries(package: str, folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.rglob("*.so")):
        # One built for another Python has a suffix that this one does not know.
        parts = *path.relative_to(folder).parent.parts, path.name.partition(".")[0]
        yield ".".join((package, *parts)), str(path)


def _extensions(framework: str, folder: Path, files: list[Any]) -> dict[str, str | None]:
    """Each prebuilt module's file, or None for one that is needed and missing."""
    if framework == "deepspeed":
        return dict(_binaries("deepspeed.ops", folder / "ops"))
    found: dict[str, str | None] = {
        file.name.partition(".")[0]: str(file.locate())
        for file in files
        if len(file.parts) == 1 and file.suffix == ".so"
    }
    if framework == "apex":
        return {**found, **{name: _top_level_file(name) or found.get(name) for name in _APEX_NEEDS}}
    if not (folder / "_C").is_dir():
        found.update({name: file for name in _EARLY_COLOSSALAI if (file := _top_level_file(name))})
    return {**found, **dict(_binaries("colossalai._C", folder / "_C"))}


def _try(name: str, file: str) -> None:
    import torch

    suffix = "." + os.path.basename(file).partition(".")[2]
    if suffix not in (*EXTENSION_SUFFIXES, ".py"):
        raise ImportError(f"it was built for another Python ({suffix})")
    module = import_file(name, file)
    # A build for another torch may load, and fail only when it is called.
    if name == "fused_layer_norm_cuda" and torch.cuda.is_available():
        module.forward(torch.ones(2, 8, device="cuda"), (8,), 1e-5)
        torch.cuda.synchronize()


def _fault(name: str, file: str | None) -> str | None:
    """Why the module does not work."""
    if file is None:
        return "it is not installed"
    return fault_in_child(lambda: _try(name, file))


def _refusal_by_deepspeed(folder: Path) -> str | None:
    """It will not use ops that were built for another release of torch."""
    record = folder / "git_version_info_installed.py"
    built = runpy.run_path(str(record))["torch_info"]["version"] if record.exists() else "0.0"
    running = ".".join(importlib.import_module("torch").__version__.split(".")[:2])
    return None if built in ("0.0", running) else f"it was built for torch {built}, not {running}"


def _describe(framework: str, folder: Path) -> dict[str, Any]:
    from importlib import metadata

    distribution = next(iter(metadata.distributions(name=framework)), None)
    files = list(distribution.files or ()) if distribution else []
    extensions = []
    for name, file in _extensions(framework, folder, files).items():
        fault = _fault(name, file)
        if framework == "deepspeed":
            fault = fault or _refusal_by_deepspeed(folder)
        extensions.append({"name": name, "file": file, "fault": fault, "covered": name in _COVERED})
    version = distribution.version if distribution else None
    return {"name": framework, "version": version, "folder": str(folder), "extensions": extensions}


def _report() -> dict[str, Any]:
    hook = getattr(sys.modules.get("_opkiln_hooks"), "hook", None)
    if hook is not None:
        sys.meta_path.remove(hook)
    frameworks = []
    for name in ("colossalai", "deepspeed", "apex"):
        spec = importlib.util.find_spec(name)
        # A bare folder of that name is no package, and PyPI has an unrelated apex.
        if spec and spec.origin and (name != "apex" or finder.has_folder(spec, "normalization")):
            frameworks.append(_describe(name, Path(spec.origin).parent))
    serves_apex = hook is not None and hook.serves_apex
    # These have their own verdict and remedy above.
    settled = {
        extension["file"]
        for framework in frameworks
        for extension in framework["extensions"]
        if extension["covered"] or extension["fault"]
    }
    return {
        "enabled": hook is not None,
        "apex": serves_apex,
        "found": frameworks,
        "packages": examine_packages(settled, with_targets="--targets" in sys.argv),
    }


if __name__ == "__main__":
    print(f"\n{json.dumps(_report())}", flush=True)
    # Nothing that was imported may print after the report.
    os._exit(0)
