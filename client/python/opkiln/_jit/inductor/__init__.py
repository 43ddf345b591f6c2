"""Inductor's graphs, the C++ that it builds for the CPU, and the timings of its kernels."""

from __future__ import annotations

import base64
import functools
import inspect
import os
import shlex
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any, Callable

import torch

from opkiln._jit.inductor.graphs import Graph, describe, describe_untraced
from opkiln._jit.inductor.redaction import redact
from opkiln._jit.inductor.withdrawals import drop_inductors_copies
from opkiln._jit.peers import is_distributed
from opkiln._jit.store import JitRecord, shared_timings
from opkiln._jit.triton import WITHHELD_TAG

_STARTUP = str(Path(__file__).parents[2] / "_frameworks" / "startup")
_TOOLCHAIN = f"Inductor {torch.__version__}"
# With these, ranks talk while they compile, so none may wait for another or skip a compile.
_COLLECTIVE_OPTIONS = (
    "_functorch.config._sync_decision_cross_ranks",
    "_inductor.config.aten_distributed_optimizations.enable_overlap_scheduling",
    "_inductor.config.distributed_max_autotune_gemm",
    "_inductor.config_comms.runtime_estimations_align_across_all_distributed_ranks",
)
# Records from before this was in the key may be stale, and hold the user's source.
_FORMAT = "2"
_is_patched = False
_graphs: dict[str, Graph] = {}  # By torch's key.
# Inductor writes small constant tensors into its kernels. It compiles one graph at a time.
_may_inline_constants = True


def _codecache() -> Any:
    return sys.modules["torch._inductor.codecache"]


def _torch_key() -> list[str]:
    return [_codecache().torch_key().hex(), str(torch.version.git_version)]


class _RemoteCache:
    """Stands for Inductor's remote cache during one compile, whose end also releases its lock."""

    def __init__(self, kind: str, takes_lock: bool) -> None:
        self._kind, self._takes_lock = kind, takes_lock
        self._missed: dict[str, JitRecord | None] = {}

    def _record(self, key: str, graph: Graph) -> JitRecord | None:
        # Inductor may launch the user's kernels to tune them, and those may wait for other ranks.
        if graph.key is None or (graph.has_user_kernels and is_distributed()):
            return None
        # A graph's C++ is written for the vectors of one CPU, which Inductor's key leaves out.
        whole_key = [_FORMAT, key, *graph.key]
        return JitRecord(self._kind, "torch.compile", _TOOLCHAIN, whole_key, is_native=True)

    def get(self, key: str) -> Any:
        # A hit in the autograd cache asks for its graphs by their keys alone.
        record = self._missed[key] = self._record(key, _graphs.get(key, Graph()))
        files = record and record.find(takes_lock=self._takes_lock)
        return {"data": base64.b64encode(files["graph.pickle"]).decode()} if files else None

    def put(self, key: str, value: Any) -> None:
        graph = _graphs.get(key, Graph(None))
        if record := self._missed.pop(key, None) or self._record(key, graph):
            whole = base64.b64decode(value["data"])
            is_private = graph.has_constants or graph.has_user_kernels
            redacted = None if is_private else redact(whole)
            record.keep({"graph.pickle": redacted or whole}, is_withheld=redacted is None)


def _option(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _ranks_talk_in_compiles() -> bool:
    options = list(filter(_option, _COLLECTIVE_OPTIONS))
    if _option("_inductor.config.reorder_for_compute_comm_overlap"):  # Else it is not obeyed.
        options += filter(_option, ["_inductor.config.aten_distributed_optimizations.spmd_check"])
    if options and is_distributed():
        _say_once(
            f"torch.{options[0]} makes ranks talk while they compile, so each compiles its own"
            " graphs, and opkiln does not cache them."
        )
        return True
    return False


@functools.lru_cache(maxsize=None)
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _serves_graphs() -> bool:
    """Not if the user has switched Inductor's remote cache on or off, or its local one off."""
    config = torch._inductor.config
    is_ours = _is_patched and config.fx_graph_remote_cache is None and config.fx_graph_cache
    return is_ours and not _ranks_talk_in_compiles()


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


def _replace_remote_cache(
    cache: Any, serves: Callable[[], bool], kind: str, takes_lock: bool
) -> None:
    theirs = cache.get_remote_cache
    cache.get_remote_cache = staticmethod(
        lambda: _RemoteCache(kind, takes_lock) if serves() else theirs()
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
    if not hasattr(module, "should_use_remote_autograd_cache"):
        return
    make_key = module.autograd_cache_key

    @functools.wraps(make_key)
    def autograd_cache_key(graph: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        global _may_inline_constants
        drop_inductors_copies(_codecache().cache_dir())
        key, lines = make_key(graph, inputs, *arguments, **options)
        _graphs[key] = describe_untraced(graph, inputs)
        _may_inline_constants = True  # After a hit, nothing tells.
        return key, lines

    module.autograd_cache_key = autograd_cache_key
    # It is stored at the first backward pass, which may need the ranks that would be waiting.
    cache = module.AOTAutogradCache
    _replace_remote_cache(cache, _serves_autograd, "inductor autograd", takes_lock=False)
    _switch_on(module, "should_use_remote_autograd_cache", _serves_autograd)


def patch_codecache(module: Any) -> None:
    global _is_patched
    if not torch.__version__.startswith("2."):
        raise LookupError(f"torch is {torch.__version__}, not 2")
    build_library = _sharing_libraries(module._worker_compile_cpp)
    make_key = module.FxGraphCache.prepare_key

    @functools.wraps(make_key)
    def prepare_key(graph: Any, *arguments: Any, **options: Any) -> Any:
        global _may_inline_constants
        drop_inductors_copies(module.cache_dir())
        key_and_lines, info = make_key(graph, *arguments, **options)
        described = describe(graph)
        _may_inline_constants = described.has_constants
        if key_and_lines:
            _graphs[key_and_lines[0]] = described
        return key_and_lines, info

    _replace_remote_cache(module.FxGraphCache, _serves_graphs, "inductor graph", takes_lock=True)
    module.FxGraphCache.prepare_key = staticmethod(prepare_key)
    module._worker_compile_cpp = build_library
    _is_patched = True


def patch_triton_codegen(module: Any) -> None:
    """Other processes compile these kernels, so each says in its decorator if it is withheld."""
    theirs = module.TritonKernel.inductor_meta_common

    def inductor_meta_common(kernel: Any) -> Any:
        meta = theirs.__func__(kernel) if inspect.ismethod(theirs) else theirs()
        return {**meta, WITHHELD_TAG: True} if _may_inline_constants else meta

    module.TritonKernel.inductor_meta_common = classmethod(inductor_meta_common)


def _library_key(builders: Any) -> list[str | bytes]:
    """The commands, with each source as its text, and without this machine's own folders."""
    outputs = {builder.get_target_file_path() for builder in builders}
    folders = [os.path.dirname(torch.__file__), sys.prefix, sys.base_prefix]
    key: list[str | bytes] = [_FORMAT, *_torch_key(), str(sysconfig.get_config_var("SOABI"))]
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
            record = JitRecord(
                "inductor C++", "torch.compile", _TOOLCHAIN, _library_key(builders), is_native=True
            )
            is_withheld = _may_inline_constants
            try:
                if files := record.find():
                    _codecache().write_atomic(target, files["library.so"])
                else:
                    build_after_headers(lock_path, builders)
                    record.keep({"library.so": Path(target).read_bytes()}, is_withheld=is_withheld)
            finally:
                record.release_lock()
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
        if self.custom_kernel and is_distributed():  # The user's own may wait for other ranks.
            return measure()
        # Not the kernel's whole file, which names the rank's own GPU.
        key = [self.fn.src, str(self.size_hints)]
        key += [str(self.triton_meta.get(part)) for part in ("signature", "constants")]
        key += [str(launcher.config) for launcher in self.launchers]
        timings = shared_timings(
            "inductor tuning", "torch.compile", _TOOLCHAIN, key, list(self.launchers), measure
        )
        if self.custom_kernel:  # Measuring ends with this, and the launch counts on it.
            self.reset_to_zero_args(*arguments, **options)
        return timings

    module.CachingAutotuner.benchmark_all_configs = benchmark_all_configs
