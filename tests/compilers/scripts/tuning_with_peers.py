"""Tunes each kernel twice on a made-up GPU, and says which were measured the second time too."""

import json
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

measured = []
gpu = SimpleNamespace(get_device_name=lambda _: "H100", synchronize=lambda: None)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_device_interface=lambda: gpu,
        get_benchmarker=lambda: lambda *_, **__: measured.append(1) or [1.0] * 3,
    )
)
triton.JITFunction.run = lambda *_, **__: None


@triton.jit
def twice(value):
    return value * 2


@triton.jit
def plain(x, width: tl.constexpr):
    tl.atomic_add(x, twice(tl.sum(tl.load(x + tl.arange(0, width)))))


@triton.jit
def spins(x, width: tl.constexpr):
    while tl.atomic_cas(x, 1, 0) != 1:
        pass


@triton.jit
def calls_one_that_spins(x, width: tl.constexpr):
    spins(x, width)


@triton.jit
def signals(x, width: tl.constexpr):
    tl.atomic_xchg(x, 1, scope="sys")


@triton.jit
def given_one(function: tl.constexpr, width: tl.constexpr):
    function(None, width)


def is_measured_again(kernel, hook=None, argument=None):
    for _ in range(2):
        measured.clear()
        configs = [triton.Config({"width": width}, pre_hook=hook) for width in (32, 64)]
        triton.autotune(configs, [])(kernel)[(1,)](argument)
    return bool(measured)


launched_by_user = triton.jit(plain.fn)
launched_by_user.run = lambda *_, **__: None
verdicts = {
    **{it.__name__: is_measured_again(it) for it in (plain, spins, calls_one_that_spins, signals)},
    "hooked": is_measured_again(plain, hook=id),
    "launched_by_user": is_measured_again(launched_by_user),
    "given_one": is_measured_again(given_one, argument=spins),
}
print(json.dumps({"measured_again": [name for name, again in verdicts.items() if again]}))
