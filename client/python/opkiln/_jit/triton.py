"""Triton's kernels and the timings of its autotuner."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, Callable

from opkiln import _native
from opkiln._jit.store import JitRecord, ask, is_distributed, shared_timings

_MANAGER_METHODS = {"get_file", "put", "get_group", "put_group"}
# With these, the user wants a compile to happen, or one key no longer means one kernel.
_DEBUGGING = ("TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_OVERRIDE", "TRITON_KERNEL_DUMP", "USE_IR_LOC")
# Holds the digest of the record that a kernel's folder is a copy of.
_MARK = "__opkiln__"
_compiling = threading.local()


def _toolchain() -> str:
    return f"Triton {sys.modules['triton'].__version__}"


def _knob(group: str, name: str) -> Any:
    """Triton has had these since 3.4, beside the variables."""
    return getattr(getattr(sys.modules.get("triton.knobs"), group, None), name, None)


def _is_left_alone() -> bool:
    is_debugging = any(os.environ.get(name, "0") not in ("", "0") for name in _DEBUGGING)
    has_manager = os.environ.get("TRITON_CACHE_MANAGER") or _knob("cache", "manager_class")
    return bool(is_debugging or has_manager or _knob("compilation", "override"))


@functools.lru_cache(maxsize=None)
def _local_folder() -> str:
    return os.fsdecode(ask(_native.files_folder) or b"")


def _manager_class(theirs: Any) -> Any:
    class Manager(theirs):  # type: ignore[misc]
        """Triton's own folder for a key, filled from the store."""

        def __init__(self, key: str) -> None:
            self._entry: JitRecord | None = None
            # Inductor also names a folder this way, and then reads it by itself.
            if "TRITON_CACHE_DIR" in os.environ or not _local_folder():
                super().__init__(key)
                return
            self.key, self.cache_dir = key, f"{_local_folder()}/triton.{key}"
            self.lock_path = f"{self.cache_dir}/lock"
            try:
                os.utime(self.cache_dir)  # The oldest folders are evicted.
            except FileNotFoundError:
                os.makedirs(self.cache_dir, 0o700, exist_ok=True)

        def get_group(self, filename: str) -> Any:
            group, known = super().get_group(filename), b""
            with contextlib.suppress(FileNotFoundError), open(self._make_path(_MARK), "rb") as mark:
                known = mark.read()
            if group and not known:
                return group
            entry = JitRecord("triton", os.path.splitext(filename)[0], _toolchain(), [self.key])
            files = entry.find(known if group else b"")
            if files is None:
                self._entry = _compiling.entry = entry
                return None
            return self._copy(filename, files, entry) if files else group

        def put_group(self, filename: str, group: dict[str, str]) -> Any:
            entry, self._entry = self._entry, None
            if entry is not None:
                files = {name: Path(path).read_bytes() for name, path in group.items()}
                metadata = json.loads(files[filename])
                if not metadata.get("ir_override"):  # The key covers only the path of such a file.
                    kept = entry.keep(files, str(metadata.get("arch", "")).replace("sm", "sm_"))
                    self._copy(filename, {} if kept is files else kept, entry)
            return super().put_group(filename, group)

        def _copy(self, filename: str, files: dict[str, bytes], entry: JitRecord) -> dict[str, str]:
            group = {name: self.put(data, name) for name, data in files.items()}
            self.put(entry.digest, _MARK)
            if group:
                super().put_group(filename, group)
            return group

    return Manager


def patch_cache(module: Any) -> None:
    version = sys.modules["triton"].__version__
    if not version.startswith("3."):
        raise LookupError(f"it is {version}, not 3")
    if module.CacheManager.__abstractmethods__ - {"has_file"} != _MANAGER_METHODS:
        raise LookupError("its CacheManager has other methods")
    manager, theirs = _manager_class(module.FileCacheManager), module.get_cache_manager
    folder_name = getattr(module, "_base32", None) or getattr(module, "_base64", str)
    module.get_cache_manager = functools.wraps(theirs)(
        lambda key: theirs(key) if _is_left_alone() else manager(folder_name(key))
    )


def patch_compiler(module: Any) -> None:
    """A cache manager is not told of a compile that fails."""
    theirs = module.compile

    @functools.wraps(theirs)
    def compile_then_release_lock(*arguments: Any, **options: Any) -> Any:
        try:
            return theirs(*arguments, **options)
        finally:
            if entry := vars(_compiling).pop("entry", None):
                entry.release_lock()

    module.compile = compile_then_release_lock


def _specialisation(value: Any, is_constant: bool) -> str:
    """What of an argument can change the kernel's code, and so whether a configuration fits."""
    if hasattr(value, "data_ptr"):
        return f"{value.dtype} {value.data_ptr() % 16 == 0}"
    if isinstance(value, tuple) and not is_constant:
        return str([_specialisation(item, False) for item in value])
    if isinstance(value, int) and not is_constant:
        return f"{value == 1} {value % 16 == 0}"
    return repr(value) if is_constant else type(value).__name__


def _kernel_of(tuner: Any) -> Any:
    return tuner if hasattr(tuner, "cache_key") else _kernel_of(tuner.fn)


def _may_need_all_ranks(tuner: Any) -> bool:
    """The user's own code runs within such measuring, and may hold a barrier."""
    names = "user_defined_pre_hook", "user_defined_post_hook", "_do_bench"
    return any(getattr(tuner, name, None) for name in names) and is_distributed()


def _tuning_key(tuner: Any, tuning_key: Any, configs: list[Any]) -> list[str]:
    module = sys.modules["triton.runtime.autotuner"]
    compiler = sys.modules["triton.compiler.compiler"]
    return [
        (getattr(module, "triton_key", None) or compiler.triton_key)(),
        compiler.make_backend(module.driver.active.get_current_target()).hash(),
        str(sorted(compiler.get_cache_invalidating_env_vars().items())),
        _kernel_of(tuner).cache_key,
        str(tuning_key),
        *tuner._opkiln_signature,
        *map(str, configs),
    ]


def patch_autotuner(module: Any) -> None:
    """Triton's own cache of timings is off by default, ignores the GPU, and skips some configs."""
    tuner = module.Autotuner
    if not hasattr(tuner, "check_disk_cache"):  # An older Triton has no place to step in.
        return
    initialise, prune, check_theirs = tuner.__init__, tuner.prune_configs, tuner.check_disk_cache

    @functools.wraps(initialise)
    def initialise_caching(self: Any, *arguments: Any, **options: Any) -> None:
        initialise(self, *arguments, **options)
        is_off = "TRITON_CACHE_AUTOTUNING" in os.environ or _knob("runtime", "interpret")
        self.cache_results = self.cache_results or not (is_off or _is_left_alone())

    @functools.wraps(prune)
    def note_arguments_and_prune(self: Any, keywords: dict[str, Any]) -> Any:
        given = {**self.nargs, **keywords}
        with contextlib.suppress(AttributeError):  # It wraps something that is no Triton kernel.
            self._opkiln_signature = [
                _specialisation(given.get(parameter.name), parameter.is_constexpr)
                for parameter in _kernel_of(self).params
            ]
        return prune(self, keywords)

    def check(self: Any, tuning_key: Any, configs: list[Any], measure: Callable[[], None]) -> Any:
        if _is_left_alone():
            return check_theirs(self, tuning_key, configs, measure)
        has_measured = False

        def timings() -> Any:
            nonlocal has_measured
            has_measured = True
            measure()
            return self.configs_timings

        if not hasattr(self, "_opkiln_signature") or _may_need_all_ranks(self):
            timings()
        else:
            key = _tuning_key(self, tuning_key, configs)
            self.configs_timings = shared_timings(
                "triton tuning", _kernel_of(self).__name__, _toolchain(), key, configs, timings
            )
            self.cache[tuning_key] = min(self.configs_timings, key=self.configs_timings.get)
        return not has_measured

    tuner.__init__, tuner.prune_configs = initialise_caching, note_arguments_and_prune
    tuner.check_disk_cache = check
