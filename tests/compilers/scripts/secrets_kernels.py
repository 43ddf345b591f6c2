"""Compiles Triton kernels whose text and settings a team store must not hold."""

import os
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def pointwise(**_):
    return lambda kernel: kernel


@triton.jit
def public(x):
    """SECRET-docstring"""
    tl.store(x + tl.program_id(0), 1.0)  # SECRET-comment


@pointwise(inductor_meta={"opkiln_withheld": True})
@triton.jit
def with_constant(x):
    tl.store(x, 81234.5)


@triton.jit
def with_variable(x):
    tl.store(x, 2.0)


def build(source):
    source = source if isinstance(source, str) else ASTSource(source, {"x": "*fp32"})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32))


by_hand = Path("by_hand.ttir")
by_hand.write_text(build(public).asm["ttir"].replace("@public", "@SECRET_ir"))
build(str(by_hand))
build(with_constant)
os.environ["TRITON_LLVM_DEBUG_ONLY"] = "SECRET-variable"
build(with_variable)
print("{}")
