"""The optimizers on other CPUs, and what the compilers make of them."""

import contextlib
import ctypes
import platform
import re
import sqlite3
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import optim
from support.devices import Cpu
from support.machine_code import BUILT_INS, compile_variant, include_dirs, variants
from support.numerics import assert_close, decode, encode, storage_type
from support.optim import FLOATS, Operands

HERE = Path(__file__).resolve().parent
OPTIONS = dict(lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2, step=3)
DLPACK_TYPES = {"float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16), None: (0, 0)}

# NumPy's wheels need x86-64-v2, so this uses the standard library's arrays.
STEP_AND_PRINT = f"""
import array, types, opkiln
from support import dlpack

arrays = [array.array("f", [(i % 13 + k) / 8 for i in range(1000)]) for k in range(4)]
memories = [types.SimpleNamespace(address=each.buffer_info()[0]) for each in arrays]
tensors = [dlpack.Tensor(each, (dlpack.CPU, 0), "float32", (1000,), (1,), 0) for each in memories]
opkiln.load_op("cpu_adam").step(*tensors, **{OPTIONS})
print(*arrays[0])
"""


@pytest.mark.extended
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this Python's own binary")
@pytest.mark.parametrize(
    ("model", "target"),
    [("qemu64", "x86-64"), ("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3")],
)
def test_an_older_cpu_gets_a_build_that_it_can_run(make_node, model, target):
    node = make_node(PYTHONPATH=HERE.parent)
    node.opkiln("prewarm", "cpu_adam", "--cpu", "x86-64-v4")
    emulated = node.run("qemu-x86_64", "-cpu", model, sys.executable, "-c", STEP_AND_PRINT)
    expected = optim.adam(*((np.arange(1000) % 13 + k) / 8 for k in range(4)), **OPTIONS)
    assert_close(np.array(emulated.stdout.split(), float), expected["p"], "float32", scale=1)
    node.python(STEP_AND_PRINT, OPKILN_CPU=target)
    assert node.stats()["compiles"] == 2


@pytest.mark.extended
def test_every_target_builds_on_one_host_whatever_the_compiler_variables_say(make_node):
    targets = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a"]
    builds = []
    for flags in (None, "-march=x86-64-v3 -D__AVX512F__"):
        node = make_node(CXXFLAGS=flags, CFLAGS=flags)
        node.opkiln("prewarm", "cpu_adam", "--cpu", ",".join(targets))
        builds.append({row["target"]: row["artifact"] for row in node.report("ls")})
    assert builds[0] == builds[1]
    assert len({builds[0][target] for target in targets}) == len(targets)


def test_cpu_adam_needs_no_cuda_torch_or_python_library(node):
    node.opkiln("prewarm", "cpu_adam")
    (row,) = node.report("ls")
    with contextlib.closing(sqlite3.connect(node.store / "store.db")) as store:
        query = "SELECT data FROM artifacts WHERE digest = ?", [bytes.fromhex(row["artifact"])]
        (packed,) = store.execute(*query).fetchone()
    plain = ctypes.create_string_buffer(1 << 20)
    size = ctypes.CDLL("libzstd.so.1").ZSTD_decompress(plain, len(plain), packed, len(packed))
    (node.folder / "op.so").write_bytes(plain.raw[:size])
    dynamic = node.run("readelf", "-d", "op.so").stdout
    assert "(SYMTAB)" in dynamic
    assert set(re.findall(r"NEEDED.*\[(.*)\]", dynamic)) <= {"libc.so.6", "libm.so.6"}


@pytest.fixture(scope="module")
def neon_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "harness"
    options = "--target=aarch64-linux-gnu -std=c++17 -O1 -fno-math-errno -static -nostdlib"
    includes = [f"-I{folder}" for folder in include_dirs("fused_optim")]
    source = HERE / "neon_harness.cpp"
    command = ["clang++-19", *options.split(), "-fuse-ld=lld", *includes, source, "-o", program]
    subprocess.run(command, check=True)
    return program


@pytest.mark.extended
@pytest.mark.parametrize(
    "dtypes",
    [
        *((dtype, dtype, dtype, dtype, None) for dtype in FLOATS),
        ("float32", "bfloat16", "float32", "float32", "bfloat16"),
        ("bfloat16", "float16", "float32", "bfloat16", "float16"),
    ],
    ids=str,
)
def test_the_neon_build(neon_program, dtypes):
    size = 32768 + 21
    named = {name: dtype for name, dtype in zip([*"pgmv", "copy_to"], dtypes) if dtype}
    operands = Operands(Cpu(), named, [size])
    codes = [part for dtype in dtypes for part in (*DLPACK_TYPES[dtype], 1)]
    request = struct.pack("<5d2q" + "BBH" * 5 + "4x", *OPTIONS.values(), size, *codes)
    request += b"".join(
        encode(operands.values[k][0], dtype).tobytes() for k, dtype in named.items()
    )
    reply = subprocess.check_output(["qemu-aarch64", neon_program], input=request)
    for name, dtype in named.items():
        stored = np.frombuffer(reply, storage_type(dtype), size)
        operands.tensors[name] = [Cpu().tensor(decode(stored, dtype), dtype)]
        reply = reply[stored.nbytes :]
    operands.expect(optim.adam, **OPTIONS)


@pytest.mark.extended
def test_fused_optim_with_sse2_alone_and_any_number_of_threads(node):
    code = f"""
        import numpy as np, opkiln
        from support import optim
        from support.devices import Cpu

        op = opkiln.load_op("fused_optim")
        operands = optim.Operands(Cpu(), dict.fromkeys("pgmv", optim.FLOATS), [5, 9, 70, 300_000])
        op.lamb(**operands.tensors, **{OPTIONS})
        operands.expect(optim.lamb, **{OPTIONS})
        total = np.zeros(1)
        op.l2norm(operands.tensors["p"], total)
        print(total.tobytes().hex())
    """
    target = "x86-64" if platform.machine() == "x86_64" else None
    variables = dict(OPKILN_CPU=target, PYTHONPATH=HERE.parent)
    assert len({node.python(code, OMP_NUM_THREADS=n, **variables).stdout for n in (1, 3)}) == 1


def test_the_variants_are_exactly_the_kernels_that_the_host_names():
    # No name is put together at run time, so the preprocessed source has them all.
    includes = [f"-I{folder}" for folder in include_dirs("fused_optim")]
    source = BUILT_INS["fused_optim"] / "fused_optim.cpp"
    text = subprocess.check_output(["clang++-19", "-E", "-P", *includes, source], text=True)
    names = re.findall(r'"(opkiln::(?:update|prepare|each)<[^"]*)"', re.sub(r'"\s+"', "", text))
    assert set(names) == set(variants("fused_optim"))


@pytest.mark.extended
@pytest.mark.parametrize(
    "variant",
    [
        name if name.endswith(",float>") else pytest.param(name, marks=pytest.mark.slow)
        for name in variants("fused_optim")
    ],
)
def test_no_spills_and_whole_packs_on_the_aligned_path(variant):
    ptx, _, _, local_bytes = compile_variant("fused_optim", variant)
    assert local_bytes == 0
    if variant.endswith(",float>"):
        (ptx,) = (entry for entry in ptx.split(".entry ") if entry.startswith("_ZN6opkiln6update"))
        coefficients = re.search(r"ld\.global.*\[(%rd\d+)", ptx)[1]
        ptx = re.sub(rf".*\[{coefficients}\b.*", "", ptx)
        # Only the loop for tails moves single elements, as many in each of the three formats.
        for access, flags in [("ld", 0), ("st", 2)]:
            halves = len(re.findall(rf"{access}\.global\.\w16", ptx))
            words = len(re.findall(rf"{access}\.global\.(?:v2\.)?\w32", ptx))
            assert words - halves / 2 <= flags
        assert "ld.global.v4" in ptx


def test_adam_on_bfloat16_is_a_short_loop_with_no_float64_or_barrier_before_it():
    code = compile_variant("fused_optim", "opkiln::update<opkiln::Adam,float>")
    assert code.shortest_loop(loads=4) <= 260
    assert not re.search(r"\b(D(ADD|MUL|FMA|SETP)|BAR)\b|F64", " ".join(code.sass().values()))
