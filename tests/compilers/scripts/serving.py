"""Has real JITs compile for an H100, as an inference server does while it starts. No GPU is needed.

Each argument is a function below. It reports a digest of each kernel, and each function's time
without its imports.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(FLASHINFER_CUDA_ARCH_LIST="9.0a", TVM_FFI_CUDA_ARCH_LIST="9.0a")
os.environ.update(CUTE_DSL_ARCH="sm_90a", FLASH_ATTENTION_ARCH="sm_90")
os.environ.update(FLASH_ATTENTION_NUM_SMS="132", FLASH_ATTENTION_FAKE_TENSOR="1")


def flashinfer(*names):
    import flashinfer.jit.cascade
    import flashinfer.jit.page
    import flashinfer.jit.rope

    yield
    for name in names:
        module = getattr(getattr(flashinfer.jit, name), f"gen_{name}_module")()
        module.build(need_lock=True)
        yield name, module.jit_library_path.read_bytes()


def tilelang(count):
    import tilelang
    from tilelang import language

    def program(step):
        row = language.Tensor((1024,), "float32")

        @language.prim_func
        def add(x: row, y: row):
            with language.Kernel(8, threads=128) as block:
                for lane in language.Parallel(128):
                    y[block * 128 + lane] = x[block * 128 + lane] + step

        return add

    yield
    for step in range(1, int(count) + 1):
        tilelang.compile(program(step), target={"kind": "cuda", "arch": "sm_90a"})
    libraries = Path.home().glob(".tilelang/cache/**/executable.so")
    yield from enumerate(sorted(map(Path.read_bytes, libraries)))


def exported(kernel):
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        kernel.export_to_c(file.name, "func")
        return Path(file.name).read_bytes()


def quack(*widths):
    import cutlass
    from quack.softmax import Softmax

    yield
    for width in widths:
        yield width, exported(Softmax.compile.__wrapped__(*[cutlass.BFloat16] * 2, int(width)))


def flash_attn():
    import torch
    from flash_attn.cute.interface import _flash_attn_bwd, _flash_attn_fwd
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        q, k, v = torch.empty(3, 2, 512, 8, 128, dtype=torch.bfloat16, device="cuda")
        yield
        out, sums, *_ = _flash_attn_fwd(q, k, v, causal=True, return_lse=True)
        _flash_attn_bwd(q, k, v, out, out, sums, causal=True)


def triton():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.build import compile_module_from_src

    @triton.jit
    def fill(x):
        triton.language.store(x, 1.0)

    module = """#include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "small", "It has loaded."};
        PyMODINIT_FUNC PyInit_small(void) { return PyModuleDef_Init(&definition); }"""
    yield
    source = triton.compiler.ASTSource(fill, {"x": "*fp32"})
    yield "kernel", triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    small = compile_module_from_src(module, "small")
    assert small.__doc__ == "It has loaded."
    yield "module", Path(small.__file__).read_bytes()


def tvm_ffi():
    from tvm_ffi import cpp

    yield
    source = "int64_t square(int64_t x) { return x * x; }"
    assert cpp.load_inline("square", cpp_sources=source, functions="square").square(12) == 144
    (library,) = Path.home().glob(".cache/tvm-ffi/square*/square.so")
    yield "square", library.read_bytes()


report = {"kernels": {}, "seconds": {}}
parts = [each.split(":") for each in sys.argv[1:] if each != "--together"]
started = [(name, globals()[name](*arguments)) for name, *arguments in parts]
for _, steps in started:
    next(steps)
if "--together" in sys.argv:
    print("ready", flush=True)
    input()
for name, steps in started:
    start = time.perf_counter()
    kernels = list(steps)
    report["seconds"][name] = time.perf_counter() - start
    report["kernels"].update((f"{name} {k}", hashlib.sha256(v).hexdigest()) for k, v in kernels)
print(json.dumps(report))
