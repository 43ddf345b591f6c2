"""Triton's kernels and the timings of its autotuner."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any, Callable

from opkiln import _native
from opkiln._jit.peers import is_distributed, tuning_may_need_peers
from opkiln._jit.store import JitRecord, ask, shared_timings

_MANAGER_METHODS = {"get_file", "put", "get_group", "put_group"}
# With these, the user wants a compile to happen, or one key no longer means one kernel.
_DEBUGGING = ("TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_OVERRIDE", "TRITON_KERNEL_DUMP", "USE_IR_LOC")
# Holds the digest of the record that a kernel's folder is a copy of, and a checksum of the copy.
_MARK = "__opkiln__"
# In the decorator of a kernel into which Inductor may have written a tensor's values.
WITHHELD_TAG = "opkiln_withheld"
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


def _read(group: dict[str, str] | None) -> dict[str, bytes]:
    """Nothing if a file has been evicted meanwhile."""
    try:
        return {name: Path(path).read_bytes() for name, path in (group or {}).items()}
    except FileNotFoundError:
        return {}


def _checksum(files: dict[str, bytes]) -> bytes:
    whole = hashlib.sha256()
    for name, data in sorted(files.items()):
        whole.update(f"{name} {len(data)} ".encode())
        whole.update(data)
    return whole.hexdigest().encode()


def _manager_class(theirs: Any) -> Any:
    class Manager(theirs):  # type: ignore[misc]
        """Triton's own folder for a key, filled from the store."""

        def __init__(self, key: str) -> None:
            self._record: JitRecord | None = None
            # Inductor also names a folder this way, and then reads it by itself.
            self._is_users = "TRITON_CACHE_DIR" in os.environ or not _local_folder()
            if self._is_users:
                super().__init__(key)
                return
            self.key, self.cache_dir = key, f"{_local_folder()}/triton.{key}"
            self.lock_path = f"{self.cache_dir}/lock"
            try:
                os.utime(self.cache_dir)  # The oldest folders are evicted.
            except FileNotFoundError:
                os.makedirs(self.cache_dir, 0o700, exist_ok=True)

        def get_file(self, filename: str) -> Any:
            if filename.endswith(".so") and os.environ.get("OPKILN_RECORD"):
                return None  # The list gets only what is asked of the store.
            path = super().get_file(filename)
            return path if path and os.path.getsize(path) else None  # A crash leaves empty files.

        def get_group(self, filename: str) -> Any:
            group = super().get_group(filename)
            files = _read(group)
            mark = _read({_MARK: self._make_path(_MARK)})
            known, _, checksum = mark.get(_MARK, b"").partition(b" ")
            if mark:
                is_intact = checksum == _checksum(files)
            else:  # Triton may have filled the user's folder by itself.
                is_intact = self._is_users and bool(files) and all(files.values())
            if is_intact and not known:
                return group
            record = JitRecord("triton", os.path.splitext(filename)[0], _toolchain(), [self.key])
            if (stored := record.find(known if is_intact else b"")) is not None:
                return self._copy(filename, stored, record, present={}) if stored else group
            self._record = _compiling.record = record
            return None

        def put_group(self, filename: str, group: dict[str, str]) -> Any:
            record, self._record = self._record, None
            written = _read(group) if record else {}
            metadata = json.loads(written.get(filename, "{}"))
            # The key covers only the path of a file that overrides the IR.
            if record and written and not metadata.get("ir_override"):
                # Triton notes the environment variables that it saw, and never reads them again.
                public = {name: value for name, value in metadata.items() if not name.isupper()}
                files = {**written, filename: json.dumps(public).encode()}
                target = str(metadata.get("arch", "")).replace("sm", "sm_")
                kept = record.keep(
                    files, target, is_withheld=getattr(_compiling, "withholds", True)
                )
                return self._copy(filename, kept, record, present=written)
            return super().put_group(filename, group)

        def _copy(
            self,
            filename: str,
            files: dict[str, bytes],
            record: JitRecord,
            present: dict[str, bytes],
        ) -> dict[str, str]:
            for name, data in files.items():
                if data != present.get(name):
                    self.put(data, name)
            self.put(record.digest + b" " + _checksum(files), _MARK)
            group = {name: self._make_path(name) for name in files}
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
    """A cache manager is told neither what is compiled, nor of a compile that fails."""
    theirs = module.compile

    @functools.wraps(theirs)
    def compile_then_release_lock(src: Any, *arguments: Any, **options: Any) -> Any:
        # A path names the user's own IR, of which Triton keeps a copy.
        lines = getattr(getattr(src, "fn", None), "raw_src", ())
        is_tagged = any(WITHHELD_TAG in line for line in lines)
        _compiling.withholds = isinstance(src, str) or is_tagged
        try:
            return theirs(src, *arguments, **options)
        finally:
            if record := vars(_compiling).pop("record", None):
                record.release_lock()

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


def _tuning_key(tuner: Any, given: dict[str, Any], key: Any, configs: list[Any]) -> list[str]:
    module = sys.modules["triton.runtime.autotuner"]
    compiler = sys.modules["triton.compiler.compiler"]
    return [
        (getattr(module, "triton_key", None) or compiler.triton_key)(),
        compiler.make_backend(module.driver.active.get_current_target()).hash(),
        str(sorted(compiler.get_cache_invalidating_env_vars().items())),
        _kernel_of(tuner).cache_key,
        str(key),
        *(_specialisation(given.get(it.name), it.is_constexpr) for it in _kernel_of(tuner).params),
        *map(str, configs),
    ]


class _Arguments(dict):  # type: ignore[type-arg]
    """A launch's positional arguments, by name."""

    keywords: dict[str, Any]


def _shares_tuning(tuner: Any, configs: list[Any], given: dict[str, Any]) -> bool:
    if _is_left_alone() or not isinstance(tuner.nargs, _Arguments):
        return False
    try:
        _kernel_of(tuner)
    except AttributeError:  # It wraps something that is no Triton kernel.
        return False
    return not (is_distributed() and tuning_may_need_peers(tuner, configs, given.values()))


def _tune_once(
    tuner: Any, given: dict[str, Any], key: Any, configs: list[Any], measure: Callable[[], None]
) -> bool:
    """Returns whether the timings came from the store."""
    is_hit = True

    def timings() -> Any:
        nonlocal is_hit
        is_hit = False
        measure()
        return tuner.configs_timings

    name, whole_key = _kernel_of(tuner).__name__, _tuning_key(tuner, given, key, configs)
    found = shared_timings("triton tuning", name, _toolchain(), whole_key, configs, timings)
    tuner.configs_timings = found
    best = tuner.cache[key] = min(found, key=found.__getitem__)
    if is_hit:
        # Measuring ends with this, and callers count on it to clear their reset_to_zero tensors.
        tuner.pre_hook({**given, **best.all_kwargs()}, reset_only=True)
    return is_hit


def patch_autotuner(module: Any) -> None:
    """Triton's own cache of timings is off by default, ignores the GPU, and skips some configs."""
    tuner = module.Autotuner
    if not hasattr(tuner, "check_disk_cache"):  # An older Triton has no place to step in.
        return
    initialise, prune, check_theirs = tuner.__init__, tuner.prune_configs, tuner.check_disk_cache

    @functools.wraps(initialise)
    def initialise_caching(self: Any, *arguments: Any, **options: Any) -> None:
        initialise(self, *arguments, **options)
        self._opkiln_has_own_cache = self.cache_results
        is_off = "TRITON_CACHE_AUTOTUNING" in os.environ or _knob("runtime", "interpret")
        self.cache_results = self.cache_results or not (is_off or _is_left_alone())

    @functools.wraps(prune)
    def note_keywords_and_prune(self: Any, keywords: dict[str, Any]) -> Any:
        # Triton drops nargs after the launch, and with it these references to tensors.
        self.nargs = _Arguments(self.nargs)
        self.nargs.keywords = keywords
        return prune(self, keywords)

    def check(self: Any, key: Any, configs: list[Any], measure: Callable[[], None]) -> Any:
        given = {**self.nargs, **getattr(self.nargs, "keywords", {})}
        if _shares_tuning(self, configs, given):
            return _tune_once(self, given, key, configs, measure)
        if getattr(self, "_opkiln_has_own_cache", True):
            return check_theirs(self, key, configs, measure)
        measure()
        return False

    tuner.__init__, tuner.prune_configs = initialise_caching, note_keywords_and_prune
    tuner.check_disk_cache = check
