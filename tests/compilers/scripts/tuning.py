"""tuning.py MODEL FAVOURITE: tunes with Triton's and Inductor's real tuners, on a made-up GPU.

No kernel runs. Each process measures its own favourite configuration as the fastest.
"""

import json
import os
import sys
import time
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

model, favourite = sys.argv[1], int(sys.argv[2])
measured, resets = [], []
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_device_interface=lambda: SimpleNamespace(
            get_device_name=lambda _: model, synchronize=lambda: None
        ),
    )
)


def measure(width):
    measured.append(width)
    time.sleep(0.05)
    return 1.0 if width == favourite else 2.0


def fill(x, n, width: tl.constexpr, kind: tl.constexpr, depth: tl.constexpr):
    tl.store(x + tl.arange(0, width), tl.zeros([width], kind))  # SECRET-comment


def with_triton():
    # Triton's own cache takes neither a hook nor a dtype.
    configs = [triton.Config({"width": w, "kind": tl.float32}, pre_hook=id) for w in (32, 64, 128)]
    kernel, launched = triton.jit(fill), []
    kernel.run = lambda *_, width, **__: launched.append(width)
    tuner = triton.autotune(
        configs,
        ["n"],
        reset_to_zero=["x"],
        do_bench=lambda run, **_: (run(), [measure(launched[-1])] * 3)[1],
    )(kernel)
    output = SimpleNamespace(zero_=lambda: resets.append(len(measured)))
    tuner[(1,)](output, 81234, depth=int(os.environ.get("DEPTH", "1")))
    return launched[-1]


def with_inductor():
    from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    configs = [triton.Config({"width": width}) for width in (32, 64, 128)]
    meta = {"device": DeviceProperties("cuda", favourite, 132, 90, warp_size=32), "signature": {}}
    tuner = CachingAutotuner(
        triton.jit(fill),
        meta,
        configs,
        None,
        [],
        False,
        HeuristicType.POINTWISE,
        custom_kernel=True,
    )
    tuner.reset_to_zero_args = lambda: resets.append(len(measured))
    facts = dict.fromkeys(["n_regs", "n_spills", "shared", "cache_hash"], 0)
    tuner.launchers = [type("Launcher", (), {"config": each, **facts})() for each in configs]
    tuner.bench = lambda launcher, *_, **__: measure(launcher.config.kwargs["width"])
    tuner.autotune_to_one_config()
    return tuner.launchers[0].config.kwargs["width"]


tune = with_triton
if "--inductor" in sys.argv:
    __import__("torch._inductor.runtime.triton_heuristics")
    tune = with_inductor
if "--distributed" in sys.argv:
    distributed = __import__("torch").distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
print("ready", flush=True)
input()
winner = tune()
is_reset = resets[-1:] == [len(measured)]
print(json.dumps({"winner": winner, "measured": len(measured), "is_reset": is_reset}))
