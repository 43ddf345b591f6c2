"""Runs at the start of each Python in a build, and stands between its scripts and torch.cuda.

It notes which GPUs they ask about. If this machine's are not those that the build is for, it also
answers, from the compute capabilities alone. torch is not imported for that.
"""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_FOLDER = os.environ["_OPKILN_GPU_FOLDER"]
# A usual card of each kind, with its GiB. Some scripts tell the kind by the name.
_CARDS = {
    60: ("Tesla P100", 16),
    61: ("Tesla P40", 24),
    70: ("Tesla V100", 16),
    75: ("Tesla T4", 16),
    80: ("NVIDIA A100", 40),
    86: ("NVIDIA GeForce RTX 3090", 24),
    89: ("NVIDIA GeForce RTX 4090", 24),
    90: ("NVIDIA H100", 80),
    100: ("NVIDIA B200", 180),
    103: ("NVIDIA B300", 270),
    120: ("NVIDIA GeForce RTX 5090", 32),
}


def _needs_real_gpu(action: str) -> RuntimeError:
    return RuntimeError(
        f"this build needs a real GPU, since it {action}. opkiln can only tell it which kind it is"
        " for. Run `opkiln install` or `opkiln wheel` on a machine that has that GPU."
    )


class _Properties:
    """Nothing that differs between cards of a kind and could decide whether a kernel works."""

    warp_size = 32
    max_threads_per_block = 1024
    shared_memory_per_block = 48 << 10
    is_integrated = is_multi_gpu_board = 0

    def __init__(self, capability: int) -> None:
        self.major, self.minor = divmod(capability, 10)
        self.name, memory = _CARDS.get(capability, (f"NVIDIA sm_{capability}", 16))
        self.total_memory = memory << 30

    def __getattr__(self, name: str) -> Any:
        if name in ("multi_processor_count", "L2_cache_size", "shared_memory_per_block_optin"):
            raise _needs_real_gpu(f"reads the card's {name}")
        raise AttributeError(f"opkiln's simulated GPU has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor})"


def _index(device: Any) -> int | None:
    """Of 1, "cuda:1" or a torch.device. None stands for the current one."""
    number = str(getattr(device, "idx", device)).rpartition(":")[2]
    return int(number) if number.isdigit() else None


def _simulate(torch: Any, capabilities: list[int]) -> None:
    cuda, start = torch.cuda, torch._C._cuda_init
    current = 0

    def set_device(device: Any) -> None:
        nonlocal current
        current = _index(device) or 0

    def properties(device: Any = None) -> _Properties:
        index = current if (named := _index(device)) is None else named
        if index >= len(capabilities):
            raise AssertionError("Invalid device id")
        return _Properties(capabilities[index])

    def start_if_possible() -> None:
        try:
            start()
        except (RuntimeError, AssertionError):
            raise _needs_real_gpu("runs code on one") from None

    cuda.is_available = lambda: True
    cuda.device_count = lambda: len(capabilities)
    cuda.current_device = lambda: current
    cuda.set_device = set_device
    cuda.init = lambda: None
    cuda.get_device_properties = properties  # torch's other questions end here.
    cuda.is_bf16_supported = lambda including_emulation=True: properties().major >= 8
    torch._C._cuda_init = start_if_possible  # Every real use of a GPU starts with it.


def _note(line: object) -> None:
    with open(os.path.join(_FOLDER, "asked"), "a") as file:
        print(line, file=file)


def _noting(ask: Callable[..., Any], subject: Callable[..., object]) -> Callable[..., Any]:
    def noting(*arguments: Any, **keywords: Any) -> Any:
        answer = ask(*arguments, **keywords)
        # torch's builder takes every GPU, and its other modules decide nothing in a wheel.
        is_torch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        if not is_torch and (line := subject(answer, *arguments, **keywords)) is not None:
            _note(line)
        return answer

    return noting


def _note_questions(cuda: Any) -> None:
    def about_device(answer: Any, device: Any = None) -> object:
        return "current" if (index := _index(device)) is None else index

    for name in ("get_device_properties", "get_device_capability", "get_device_name"):
        setattr(cuda, name, _noting(getattr(cuda, name), about_device))
    # A yes holds for every GPU that the wheel's code runs on.
    cuda.is_bf16_supported = _noting(
        cuda.is_bf16_supported, lambda answer, *_, **__: None if answer else "current"
    )


def _adapt(torch: Any) -> None:
    try:
        with open(os.path.join(_FOLDER, "simulated.json")) as file:
            capabilities = json.load(file)
    except FileNotFoundError:  # This process has outlived the build.
        return
    if hasattr(getattr(torch, "_C", None), "_cuda_init"):
        if capabilities:
            _simulate(torch, capabilities)
        _note_questions(torch.cuda)


class _Finder:
    """torch's own import must see the machine as it is, so this acts at its end."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others: Any = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _adapt(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())
