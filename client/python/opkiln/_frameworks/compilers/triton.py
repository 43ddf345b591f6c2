"""Triton's kernels and the timings of its autotuner."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any, Callable

from ... import _native
from .entries import Entry, ask, shared_timings

_MANAGER_METHODS = {"get_file", "put", "get_group", "put_group"}
# With these, the user wants a compile to happen, or one key no longer means one kernel.
_DEBUGGING = ("TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_OVERRIDE", "TRITON_KERNEL_DUMP", "USE_IR_LOC")
# Holds the digest of the record that a kernel's folder is a copy of.
_MARK = "__opkiln__"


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
            self._entry: Entry | None = None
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
            entry = Entry("triton", os.path.splitext(filename)[0], _toolchain(), [self.key])
            files = entry.find(known if group else b"")
            if files is None:
                self._entry = entry
                return None
            return self._copy(filename, files, entry) if files else group

        def put_group(self, filename: str, group: dict[str, str]) -> Any:
            entry, self._entry = self._entry, None
            if entry is not None:
                files = {name: Path(path).read_bytes() for name, path in group.items()}
                # The key covers only the path of such a file.
                if not json.loads(files[filename]).get("ir_override"):
                    kept = entry.keep(files)
                    self._copy(filename, {} if kept is files else kept, entry)
            return super().put_group(filename, group)

        def _copy(self, filename: str, files: dict[str, bytes], entry: Entry) -> dict[str, str]:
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


def gpu_model() -> str:
    driver = sys.modules["triton"].runtime.driver.active
    return str(driver.get_device_interface().get_device_name(driver.get_current_device()))


def _tuning_entry(tuner: Any, tuning_key: Any, configs: list[Any]) -> Entry:
    module = sys.modules["triton.runtime.autotuner"]
    compiler = sys.modules["triton.compiler.compiler"]
    kernel = tuner.fn
    while not hasattr(kernel, "cache_key"):
        kernel = kernel.fn
    key = [
        (getattr(module, "triton_key", None) or compiler.triton_key)(),
        compiler.make_backend(module.driver.active.get_current_target()).hash(),
        str(sorted(compiler.get_cache_invalidating_env_vars().items())),
        kernel.cache_key,
        str(tuning_key),
        *map(str, configs),
    ]
    return Entry("triton tuning", kernel.__name__, _toolchain(), key, target=gpu_model())


def patch_autotuner(module: Any) -> None:
    """Triton's own cache of timings is off by default, ignores the GPU, and skips some configs."""
    tuner = module.Autotuner
    if not hasattr(tuner, "check_disk_cache"):  # Before 3.4 there is no place to step in.
        return
    initialise, check_theirs = tuner.__init__, tuner.check_disk_cache

    @functools.wraps(initialise)
    def initialise_caching(self: Any, *arguments: Any, **options: Any) -> None:
        initialise(self, *arguments, **options)
        is_off = "TRITON_CACHE_AUTOTUNING" in os.environ or _knob("runtime", "interpret")
        self.cache_results = self.cache_results or not (is_off or _is_left_alone())

    def check(self: Any, tuning_key: Any, configs: list[Any], measure: Callable[[], None]) -> Any:
        try:
            entry = None if _is_left_alone() else _tuning_entry(self, tuning_key, configs)
        except AttributeError:  # Another kind of kernel or device, of which we know too little.
            measure()
            return False
        if entry is None:
            return check_theirs(self, tuning_key, configs, measure)
        measured = []

        def timings() -> Any:
            measured.append(measure())  # type: ignore[func-returns-value]
            return self.configs_timings

        self.configs_timings = shared_timings(entry, configs, timings)
        self.cache[tuning_key] = min(self.configs_timings, key=self.configs_timings.get)
        return not measured

    tuner.__init__, tuner.check_disk_cache = initialise_caching, check
