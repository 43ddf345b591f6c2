"""`opkiln doctor`'s checks of installed packages.

It is a script for the Python of the environment, which need not have opkiln. Its last line of
output is the report, in JSON.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import runpy
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, Iterator

if __name__ == "__main__" and "opkiln" not in sys.modules:
    # Through sys.path, the packages beside opkiln would count as the environment's.
    _package = Path(os.path.abspath(__file__)).parents[1] / "__init__.py"
    _spec: Any = importlib.util.spec_from_file_location("opkiln", _package)
    sys.modules["opkiln"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["opkiln"])

from opkiln import Error
from opkiln._frameworks import deepspeed
from opkiln._hooks import finder, table
from opkiln._packages.fit import examine_packages
from opkiln._packages.installed import distributions
from opkiln._packages.lazy import folder as lazy_folder
from opkiln._packages.lazy import report as lazy_report
from opkiln._packages.scripts.loading import fault_in_child, import_file
from opkiln._system import gpus
from opkiln._system.messages import UserError

_APEX_NEEDS = ("amp_C", "fused_layer_norm_cuda")
_EARLY_COLOSSALAI = ("cpu_adam", "colossal_C", "colossal_layer_norm_cuda")
_COVERED = {
    *table.CPU_MODULES,
    *table.GPU_MODULES,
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
    importlib.import_module("torch")  # Once, for all children.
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
        # A binary that has no sources beside it is used unless loading it raises an error.
        is_kept = framework == "apex" and (not fault or fault.startswith("it crashes"))
        covered = name in _COVERED and not is_kept
        extensions.append({"name": name, "file": file, "fault": fault, "covered": covered})
    version = distribution.version if distribution else None
    return {"name": framework, "version": version, "folder": str(folder), "extensions": extensions}


def _frameworks() -> Iterator[dict[str, Any]]:
    for name in ("colossalai", "deepspeed", "apex"):
        spec = importlib.util.find_spec(name)
        # A bare folder of that name is no package, and PyPI has an unrelated apex.
        if spec and spec.origin and (name != "apex" or finder.has_folder(spec, "normalization")):
            yield _describe(name, Path(spec.origin).parent)


class _Section:
    """The rows that doctor shows, its problems, and the packages that need a rebuild."""

    def __init__(self, enabled: bool, serves_apex: bool) -> None:
        self._enabled = enabled
        hooks = "enabled, with apex" if serves_apex else "enabled"
        self.rows = [("hooks", hooks if enabled else "only under `opkiln run`")]
        self.problems: list[str] = []
        self.broken: list[str] = []

    def add_framework(self, framework: dict[str, Any]) -> None:
        name = framework["name"]
        self.rows.append((name, f"{framework['version'] or 'a copy'} in {framework['folder']}"))
        if not framework["extensions"]:
            self.rows.append(("", "no prebuilt extensions; opkiln covers its optimizers"))
        for extension in framework["extensions"]:
            module, fault, covered = extension["name"], extension["fault"], extension["covered"]
            state = f"is broken: {fault}" if fault else "loads"
            cover = "covered" if covered else "not covered"
            self.rows.append(("", f"{module} ({cover} by opkiln) {state}"))
            if fault and not covered:
                remedy = f"opkiln does not cover it: run `opkiln repair {name}`."
                self.problems.append(f"{module} {state}\n{remedy}")
                self.broken.append(name)
            elif fault and not self._enabled:
                remedy = "opkiln covers it: use `opkiln run -- COMMAND` or `opkiln enable`."
                self.problems.append(f"{module} {state}\n{remedy}")

    def add_package(self, package: dict[str, Any]) -> None:
        title = f"{package['name']} {package['version']}"
        if package["fault"]:
            self.rows.append(("", f"{title} does not fit this environment"))
            self.problems.append(f"{title} {package['fault']}.\n{package['remedy']}")
            self.broken += [package["name"]] if package["name"] != "torch" else []

    def add_lazy_package(self, lazy: lazy_folder.LazyFolder) -> None:
        try:
            self.rows.append(("", f"{lazy.name} {lazy_report.summary(lazy)}"))
            self.problems += lazy_report.problems(lazy)
            self.broken += [lazy.name] if lazy.environment_fault() else []
        except UserError as error:
            self.problems.append(str(error))


def _report() -> dict[str, Any]:
    hook = getattr(sys.modules.get("_opkiln_hooks"), "hook", None)
    if hook is not None:
        sys.meta_path.remove(hook)
    serves_apex = hook is not None and hook.serves_apex
    section = _Section(hook is not None, serves_apex)
    frameworks = list(_frameworks())
    for framework in frameworks:
        section.add_framework(framework)
    if not frameworks:
        section.rows.append(("frameworks", "none of ColossalAI, DeepSpeed and apex"))
    # These have their own finding and remedy above.
    reported = {
        extension["file"]
        for framework in frameworks
        for extension in framework["extensions"]
        if extension["covered"] or extension["fault"]
    }
    packages = examine_packages(reported, gpus.visible_gpus())
    section.rows.append(("packages", f"{len(packages)} with libraries that use torch or CUDA"))
    for package in packages:
        section.add_package(package)
    for lazy in lazy_folder.unfinished(distributions(sys.path[1:]).values()):
        section.add_lazy_package(lazy)
    return {
        "enabled": hook is not None,
        "apex": serves_apex,
        "found": frameworks,
        "packages": packages,
        "broken": list(dict.fromkeys(section.broken)),
        "rows": section.rows,
        "problems": section.problems,
    }


def broken_packages() -> list[str]:
    """The names that a bare `opkiln repair` takes. The environment's own Python examines them."""
    python = os.environ.get("_OPKILN_PYTHON") or sys.executable
    done = subprocess.run([python, os.path.abspath(__file__)], capture_output=True)
    if done.returncode != 0:
        raise Error(f"{python} could not examine its packages:\n{os.fsdecode(done.stderr)}")
    return list(json.loads(done.stdout.splitlines()[-1])["broken"])


if __name__ == "__main__":
    print(f"\n{json.dumps(_report())}", flush=True)
    # Nothing that was imported may print after the report.
    os._exit(0)
