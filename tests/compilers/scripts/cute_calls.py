"""Compiles functions of the CuTe DSL that run on the host, each after a change that a key must see.

It reports what each one computed, and whether it came from the cache.
"""

import builtins
import collections
import dataclasses
import enum
import functools
import json
import logging
import os
import random
import sys

# As TileLang, Ray and Ubuntu do before the DSL is imported.
sys.excepthook = lambda *error: sys.__excepthook__(*error)

import cutlass  # noqa: E402
import helpers  # noqa: E402
import torch  # noqa: E402
from cutlass import cute  # noqa: E402
from cutlass.base_dsl.runtime.jit_arg_adapters import JitArgAdapterRegistry  # noqa: E402

OFFSET = 0


@dataclasses.dataclass
class Options:
    power: int = 1


class Scale:
    extra = 0

    def __init__(self, factor):
        self.factor, self.options = factor, Options()

    def addend(self):
        return OFFSET + self.extra + helpers.addend() + int(os.environ.get("SCALE_ADDEND", "0"))

    @cute.jit
    def __call__(self, x: cute.Tensor, bias: cutlass.Int32 = 0):
        self.total = self.factor**self.options.power
        x[0] = x[0] * self.total + self.addend() + bias


@cute.jit
def apply(x: cute.Tensor, change: cutlass.Constexpr):
    x[0] = change(x[0])


def fake(dtype=cutlass.Int32):
    return cute.runtime.make_fake_compact_tensor(
        dtype, (cute.sym_int(),), memspace=cutlass.AddressSpace.generic
    )


report = {}


def note(name, function, *arguments, dtype=torch.int32, then=(), **named):
    kernel = cute.compile(function, *arguments, options="--enable-tvm-ffi")
    x = torch.tensor([10, 0], dtype=dtype)
    kernel(x, *then, **named)
    report[name] = x[0].item(), type(kernel).__name__ == "CachedKernel"
    return kernel


note("plain", scale := Scale(2), fake(), 0)
report["left by the trace"] = scale.total, True
kernel = note("with a keyword", Scale(2), fake(), 5, bias=7)
report["another attribute"] = "call" in kernel.function_name, True
note("another attribute's value", Scale(3), fake(), 0)
note("another dtype", Scale(2), fake(cutlass.Float32), 0, dtype=torch.float32)
scale = Scale(2)
scale.options.power = 2
note("a nested attribute", scale, fake(), 0)
for length in (2, 50):
    real = cute.runtime.from_dlpack(torch.zeros(length, dtype=torch.int32), enable_tvm_ffi=True)
    note(f"a real tensor of {length}", Scale(2), real.mark_layout_dynamic(), 0)
OFFSET = 1
note("a global", Scale(2), fake(), 0)
Scale.extra = 1
note("a class attribute", Scale(2), fake(), 0)
os.environ["SCALE_ADDEND"] = "1"
note("a variable", Scale(2), fake(), 0)
helpers.ADDEND += 1
note("another module's global", Scale(2), fake(), 0)
for step in (1, 2):
    note(f"a closure of {step}", apply, fake(), (lambda by: lambda x: x + by)(step))
    note(f"a partial of {step}", apply, fake(), functools.partial(lambda by, x: x - by, step))


@functools.lru_cache(maxsize=8)
def remembered():
    return OFFSET


def member_of(module):
    return module.ADDEND


def imported():
    import helpers as own

    return own.ADDEND


twofold = functools.lru_cache(maxsize=8)(lambda x: 2 * x)


def marked():
    return marked._step


@cute.jit
def marked_kernel(x: cute.Tensor):
    x[0] = x[0] + marked_kernel.step


def by_name(owner, name):
    return getattr(owner, name.lower())


class Mode(enum.Enum):
    FAST = 1


class Picker:
    def pick_offset(self):
        return OFFSET


class Asking:
    def __init__(self):
        self.step = random.randrange(OFFSET, OFFSET + 1)

    @cute.jit
    def __call__(self, x: cute.Tensor):
        x[0] = x[0] + self.step

    @cute.jit
    def anew(self, x: cute.Tensor):
        x[0] = x[0] + type(self)().step


class Length:
    pass


@JitArgAdapterRegistry.register_jit_arg_adapter(Length)
def as_number(length):
    return cutlass.Int32(0) if OFFSET == 1 else cutlass.Int64(0)


@cute.jit
def add_words(x: cute.Tensor, length):
    x[0] = x[0] + length.width // 32


class Base:
    pass


class Derived(Base):
    pass


log, kind = logging.getLogger("kernel"), "offset"
for step in (1, 2):
    OFFSET = helpers.ADDEND = Derived.step = builtins.ADDED = step
    remembered.cache_clear()
    remembered()
    defaults = collections.defaultdict(functools.partial(int, step))
    log.setLevel(step)
    os.environ.update({"KERNEL_STEP": str(step), f"KERNEL_{step}_ON": "1"})
    marked._step = marked_kernel.step = by_name.step = twofold.step = Mode.FAST.step = step
    note(f"a kernel's attribute of {step}", marked_kernel, fake())
    for name, change in {
        "a module's __getattr__": lambda x: x + helpers.computed,
        "a module's member by its name": lambda x: x + getattr(helpers, "ADDEND", 0),
        "an import": lambda x: x + imported(),
        "a method with a computed name": lambda x: x + getattr(Picker(), f"pick_{kind}")(),
        "a wholly computed name": lambda x: x + getattr(Picker(), "tesffo_kcip"[::-1])(),
        "a default": lambda x, defaults=defaults: x + defaults.copy()[0],
        "a logger's level": lambda x: x + 2 - log.isEnabledFor(1),
        "a logger's level by a computed name": lambda x: x + by_name(log, "LEVEL"),
        "a function's private attribute": lambda x: x + marked(),
        "a function's attribute by a computed name": lambda x: x + by_name(by_name, "STEP"),
        "a memoized function's attribute": lambda x: x + twofold.step,
        "an enum member's attribute": lambda x: x + Mode.FAST.step,
        "a variable with a computed name": lambda x: x + int(os.getenv("kernel_step".upper())),
        "all variables": lambda x: x + sum(it.endswith("_ON") for it in map(str.strip, os.environ)),
        "an added builtin": lambda x: x + ADDED,  # noqa: F821
        "a module as a value": lambda x: x + member_of(helpers),
        "a subclass": lambda x: x + Base.__subclasses__()[0].step,
    }.items():
        note(f"{name} of {step}", apply, fake(), change)
    note(f"an adapter of {step}", add_words, fake(), Length(), then=[0])
    note(f"a constructor's answer of {step}", Asking(), fake())
    note(f"a constructor in the trace of {step}", Asking().anew, fake())
    OFFSET = 0
    note(f"a memoized answer of {step}", apply, fake(), lambda x: x + remembered())
note("torch and a builtin", apply, fake(), lambda x: x + max(1, torch.int32 == torch.float32))
note("chance", apply, fake(), lambda x: x + random.randrange(5, 6))
note("a file", apply, fake(), lambda x: x + len(open(sys.argv[0]).read(1)))  # noqa: SIM115
seen = []
note("a side effect", apply, fake(), lambda x: seen.append(1) or x + len(seen))
with cutlass.cutlass_dsl.CuTeDSL._get_dsl().trace_finalize_hooks(lambda *_: None):
    note("a hook", apply, fake(), (lambda by: lambda x: x + by)(1))
print(json.dumps(report))
