"""Inductor's graphs, the C++ that it builds for the CPU, and the timings of its kernels."""

from __future__ import annotations

import functools
import json
import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any, Callable

import torch

from opkiln._jit.store import JitRecord, is_distributed, shared_timings

_STARTUP = str(Path(__file__).parents[2] / "_frameworks" / "startup")
_TOOLCHAIN = f"Inductor {torch.__version__}"
# With these, ranks talk while they compile, so none may wait for another or skip a compile.
_COLLECTIVE_OPTIONS = (
    "_functorch.config._sync_decision_cross_ranks",
    "_inductor.config.aten_distributed_optimizations.enable_overlap_scheduling",
    "_inductor.config.aten_distributed_optimizations.spmd_check",
    "_inductor.config.distributed_max_autotune_gemm",
    "_inductor.config_comms.runtime_estimations_align_across_all_distributed_ranks",
)
_is_patched = False


def _codecache() -> Any:
    return sys.modules["torch._inductor.codecache"]


def _torch_key() -> list[str]:
    return [_codecache().torch_key().hex(), str(torch.version.git_version)]


class _Graphs:
    """Stands for Inductor's remote cache during one compile, whose end also ends its turn."""

    def __init__(self, kind: str, takes_lock: bool) -> None:
        self._kind, self._takes_lock = kind, takes_lock
        self._missed: dict[str, JitRecord] = {}

    def _entry(self, key: str) -> JitRecord:
        # A graph's C++ is written for the vectors of one CPU, which Inductor's key leaves out.
        return JitRecord(self._kind, "torch.compile", _TOOLCHAIN, [key], is_native=True)

    def get(self, key: str) -> Any:
        entry = self._missed[key] = self._entry(key)
        files = entry.find(takes_lock=self._takes_lock)
        return files and json.loads(files["graph.json"])

    def put(self, key: str, value: Any) -> None:
        entry = self._missed.pop(key, None) or self._entry(key)
        entry.keep({"graph.json": json.dumps(value).encode()})


def _option(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _serves_graphs() -> bool:
    """Not if the user has switched Inductor's remote cache on or off, or its local one off."""
    config = torch._inductor.config
    is_ours = _is_patched and config.fx_graph_remote_cache is None and config.fx_graph_cache
    return is_ours and not (is_distributed() and any(map(_option, _COLLECTIVE_OPTIONS)))


def _serves_autograd() -> bool:
    config = torch._functorch.config
    return (
        _serves_graphs()
        and config.enable_remote_autograd_cache is None
        and config.enable_autograd_cache
        and not torch._inductor.config.force_disable_caches
    )


def _switch_on(module: Any, question: str, serves: Callable[[], bool]) -> None:
    if theirs := getattr(module, question, None):
        setattr(module, question, functools.wraps(theirs)(lambda: serves() or theirs()))


def _stand_in(cache: Any, serves: Callable[[], bool], kind: str, takes_lock: bool) -> None:
    theirs = cache.get_remote_cache
    cache.get_remote_cache = staticmethod(
        lambda: _Graphs(kind, takes_lock) if serves() else theirs()
    )


def patch_utils(module: Any) -> None:
    _switch_on(module, "should_use_remote_fx_graph_cache", _serves_graphs)
    theirs = getattr(module, "python_subprocess_env", None)

    def environment_with_hooks() -> Any:
        """Compile workers get their PYTHONPATH from sys.path, which the hooks' folder has left."""
        environment = theirs()  # type: ignore[misc]
        if _STARTUP in os.environ.get("PYTHONPATH", "").split(":"):
            environment["PYTHONPATH"] = f"{_STARTUP}:{environment['PYTHONPATH']}"
        return environment

    if theirs:
        module.python_subprocess_env = environment_with_hooks


def patch_autograd_cache(module: Any) -> None:
    if hasattr(module, "should_use_remote_autograd_cache"):
        # It is stored at the first backward pass, which may need the ranks that would be waiting.
        _stand_in(module.AOTAutogradCache, _serves_autograd, "inductor autograd", takes_lock=False)
        _switch_on(module, "should_use_remote_autograd_cache", _serves_autograd)


def patch_codecache(module: Any) -> None:
    global _is_patched
    if not torch.__version__.startswith("2."):
        raise LookupError(f"torch is {torch.__version__}, not 2")
    build_library = _sharing_libraries(module._worker_compile_cpp)
    _stand_in(module.FxGraphCache, _serves_graphs, "inductor graph", takes_lock=True)
    module._worker_compile_cpp = build_library
    _is_patched = True


def _library_key(builders: Any) -> list[str | bytes]:
    """The commands, with each source as its text, and without this machine's own folders."""
    outputs = {builder.get_target_file_path() for builder in builders}
    folders = [os.path.dirname(torch.__file__), sys.prefix, sys.base_prefix]
    key: list[str | bytes] = [*_torch_key(), str(sysconfig.get_config_var("SOABI"))]
    for builder in builders:
        compiler, *words = shlex.split(builder.get_command_line())
        key.append(_codecache().get_compiler_version_info(compiler))
        for word in words:
            if word in outputs:
                key.append("output")
            elif word.endswith((".cpp", ".h", ".o", ".a")) and os.path.isfile(word):
                key.append(Path(word).read_bytes())
            else:
                is_folder = word.startswith(("-I", "-L"))
                own = [folder for folder in folders if is_folder and word[2:].startswith(folder)]
                key.append(word.replace(own[0], "", 1) if own else word)
    return key


def _sharing_libraries(build: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
    # Precompiled headers take longer than all the rest, so each waits until a compile needs it.
    headers: dict[str, tuple[str, Any]] = {}

    def build_after_headers(lock_path: str, builders: Any) -> None:
        for builder in builders:
            for word in shlex.split(builder.get_command_line()):
                if word in headers:
                    build(*headers[word])
        build(lock_path, builders)

    @functools.wraps(build)
    def build_library(lock_path: str, builders: Any) -> None:
        target = builders[-1].get_target_file_path()
        if not _serves_graphs() or torch._inductor.config.force_disable_caches:
            return build_after_headers(lock_path, builders)
        if target.endswith((".gch", ".pch")):
            headers[target[:-4]] = lock_path, builders
        elif os.path.exists(target):
            build(lock_path, builders)  # Whoever is still writing it has the lock.
        else:
            entry = JitRecord(
                "inductor C++", "torch.compile", _TOOLCHAIN, _library_key(builders), is_native=True
            )
            try:
                if files := entry.find():
                    _codecache().write_atomic(target, files["library.so"])
                else:
                    build_after_headers(lock_path, builders)
                    entry.keep({"library.so": Path(target).read_bytes()})
            finally:
                entry.release_lock()
        return None

    # Older versions pass other arguments, and build their libraries unshared.
    return build_library if build.__code__.co_varnames[1] == "cpp_builders" else build


def patch_heuristics(module: Any) -> None:
    theirs = module.CachingAutotuner.benchmark_all_configs

    @functools.wraps(theirs)
    def benchmark_all_configs(self: Any, *arguments: Any, **options: Any) -> Any:
        measure = functools.partial(theirs, self, *arguments, **options)
        config = torch._inductor.config
        is_ours = config.autotune_remote_cache is None and config.autotune_local_cache
        if not is_ours or config.force_disable_caches or self.device_props.type != "cuda":
            return measure()
        # Not the kernel's whole file, which names the rank's own GPU.
        key = [self.fn.src, str(self.size_hints)]
        key += [str(self.triton_meta.get(part)) for part in ("signature", "constants")]
        key += [str(launcher.config) for launcher in self.launchers]
        return shared_timings(
            "inductor tuning", "torch.compile", _TOOLCHAIN, key, list(self.launchers), measure
        )

    module.CachingAutotuner.benchmark_all_configs = benchmark_all_configs
