"""Instructions give what the PTX manual says, in values worked out from it and not from a run.

A case reads the registers %a, %b and %c and writes %d. Each comes in 16, 32 and 64 bits and as a
predicate, as in %a32 and %dp.
"""

import math
import re
import struct
import subprocess

import numpy as np
import pytest
from support import toolchains
from support.driver import DriverError
from support.numerics import decode, encode


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def f64(value):
    return struct.unpack("Q", struct.pack("d", value))[0]


ONE, MINUS_ZERO, INF, NAN, TINY = f32(1), f32(-0.0), f32(math.inf), 0x7FFFFFFF, f32(2**-30)

# Each has an instruction, and rows of sources that end in the result.
INTEGERS = {
    "add.u16 %d16, %a16, %b16": [(0xFFFF, 2, 1)],
    "sub.s64 %d64, %a64, %b64": [(1 << 32, 1, 0xFFFFFFFF)],
    "add.sat.s32 %d32, %a32, %b32": [(2**31 - 1, 1, 2**31 - 1), (-(2**31), -1, -(2**31))],
    "mul.lo.s32 %d32, %a32, %b32": [(-3, 0x40000001, 0x3FFFFFFD)],
    "mul.hi.s32 %d32, %a32, %b32": [(-1, 2, -1), (2**30, 8, 2)],
    "mul.hi.u32 %d32, %a32, %b32": [(-1, 2, 1)],
    "mul.hi.u64 %d64, %a64, %b64": [(-1, -1, -2)],
    "mul.wide.s16 %d32, %a16, %b16": [(-2, 0x7FFF, -65534)],
    "mul.wide.u16 %d32, %a16, %b16": [(-1, -1, 0xFFFE0001)],
    "mad.wide.s32 %d64, %a32, %b32, %c64": [(-2, 2**31 - 1, 1, 3 - 2**32)],
    "add.cc.u32 %d32, %a32, %b32; addc.u32 %d32, %c32, 0": [(-1, 1, 5, 6), (-2, 1, 5, 5)],
    "sub.cc.u64 %d64, %a64, %b64; subc.u64 %d64, %c64, 0": [(0, 1, 5, 4), (1, 1, 5, 5)],
    "mad.lo.cc.u32 %d32, %a32, %b32, %c32; madc.hi.u32 %d32, %a32, %b32, 0": [(-1, 2, 2, 2)],
    "div.s32 %d32, %a32, %b32": [(-7, 2, -3), (7, -1, -7)],
    "div.u64 %d64, %a64, %b64": [(-1, 2, 2**63 - 1)],
    "rem.s32 %d32, %a32, %b32": [(-7, 2, -1)],
    "min.s16 %d16, %a16, %b16": [(-1, 1, -1)],
    "max.u32 %d32, %a32, %b32": [(-1, 1, -1)],
    "abs.s32 %d32, %a32": [(-5, 5), (-(2**31), -(2**31))],
    "neg.s64 %d64, %a64": [(5, -5)],
    "not.b32 %d32, %a32": [(0xF0, 0xFFFFFF0F)],
    "xor.pred %dp, %ap, %bp": [(0, 0, 0), (0, 1, 1), (1, 1, 0)],
    "shl.b32 %d32, %a32, %b32": [(3, 31, 2**31), (3, 32, 0)],
    "shr.s32 %d32, %a32, %b32": [(-8, 1, -4), (-8, 40, -1)],
    "shr.u16 %d16, %a16, %b32": [(0x18000, 15, 1), (0x8000, 16, 0)],
    "shf.l.wrap.b32 %d32, %a32, %b32, %c32": [(0xAB000000, 1, 8, 0x1AB), (7, 9, 32, 9)],
    "shf.r.clamp.b32 %d32, %a32, %b32, %c32": [(0x100, 0xCD, 8, 0xCD000001), (7, 9, 40, 9)],
    "popc.b64 %d32, %a64": [(-2, 63)],
    "clz.b32 %d32, %a32": [(0, 32), (0x100, 23)],
    "brev.b32 %d32, %a32": [(6, 0x60000000)],
    "bfind.s32 %d32, %a32": [(0x100, 8), (-0x101, 8), (-1, -1), (0, -1)],
    "bfind.shiftamt.u64 %d32, %a64": [(0x100, 55), (0, -1)],
    "bfe.u32 %d32, %a32, %b32, %c32": [(0xABCD, 4, 8, 0xBC), (-1, 28, 8, 15), (-1, 4, 0, 0)],
    "bfe.s32 %d32, %a32, %b32, %c32": [(0xABCD, 4, 8, -0x44), (2**31, 28, 8, -8), (-1, 4, 0, 0)],
    "bfi.b32 %d32, %a32, %b32, %c32, 8": [(0x1FF, 0, 4, 0xFF0), (0, -1, 28, 0x0FFFFFFF)],
    "prmt.b32 %d32, %a32, %b32, %c32": [(0x83020100, 0x07060504, 0x7B94, 0x07FF0004)],
    "lop3.b32 %d32, %a32, %b32, %c32, 0xCA": [(0xFF00, 0x1234, 0x5678, 0x1278)],
    "selp.b64 %d64, %a64, %b64, %cp": [(-1, 2, 1, -1), (-1, 2, 0, 2)],
    "mov.b32 %d32, {%a16, %b16}": [(0x11234, 0x5678, 0x56781234)],
    "mov.b64 {%c32, %d32}, %a64": [(0x1122334455667788, 0x11223344)],
    "mov.u32 %d32, 1; @!%ap mov.u32 %d32, 2": [(1, 1), (0, 2)],
}
FLOATS = {
    "add.f32 %d32, %a32, %b32": [(ONE, f32(2**-24), ONE), (1, 1, 2), (INF, f32(-math.inf), NAN)],
    "add.rp.f32 %d32, %a32, %b32": [(ONE, TINY, ONE + 1)],
    "sub.rz.f32 %d32, %a32, %b32": [(ONE, TINY, ONE - 1)],
    "add.rm.f64 %d64, %a64, %b64": [(f64(-1), f64(-(2**-60)), f64(-1) + 1)],
    "mul.ftz.f32 %d32, %a32, %b32": [(f32(2**-126), f32(-0.5), MINUS_ZERO), (1, f32(2**100), 0)],
    "add.sat.f32 %d32, %a32, %b32": [(ONE, ONE, ONE), (f32(-1), 0, 0), (NAN, 0, 0)],
    "fma.rn.f32 %d32, %a32, %b32, %c32": [(ONE + 1, ONE + 1, f32(-1 - 2**-22), f32(2**-46))],
    "div.rn.f32 %d32, %a32, %b32": [(ONE, f32(3), 0x3EAAAAAB)],
    "div.rz.f32 %d32, %a32, %b32": [(ONE, f32(3), 0x3EAAAAAA)],
    "div.approx.f32 %d32, %a32, %b32": [(f32(6), f32(2), f32(3)), (f32(2**126), f32(2**127), 0)],
    "rcp.approx.ftz.f32 %d32, %a32": [(f32(4), f32(0.25)), (1, INF)],
    "rcp.approx.ftz.f64 %d64, %a64": [(f64(4), f64(0.25))],
    "sqrt.rn.f64 %d64, %a64": [(f64(2), 0x3FF6A09E667F3BCD)],
    "rsqrt.approx.f32 %d32, %a32": [(f32(0.25), f32(2)), (f32(-1), NAN), (0, INF)],
    "ex2.approx.ftz.f32 %d32, %a32": [(f32(3), f32(8)), (f32(-130), 0)],
    "lg2.approx.f32 %d32, %a32": [(f32(8), f32(3)), (0, f32(-math.inf))],
    "sin.approx.f32 %d32, %a32": [(MINUS_ZERO, MINUS_ZERO), (INF, NAN)],
    "cos.approx.f32 %d32, %a32": [(0, ONE)],
    "tanh.approx.f32 %d32, %a32": [(f32(-math.inf), f32(-1))],
    "min.f32 %d32, %a32, %b32": [(NAN, ONE, ONE), (ONE, NAN, ONE), (0, MINUS_ZERO, MINUS_ZERO)],
    "max.f64 %d64, %a64, %b64": [(f64(-0.0), 0, 0), (f64(math.nan), f64(2), f64(2))],
    "max.NaN.f32 %d32, %a32, %b32": [(ONE, NAN - 1, NAN), (ONE, 0, ONE)],
    "neg.f32 %d32, %a32": [(0, MINUS_ZERO)],
    "abs.ftz.f32 %d32, %a32": [(MINUS_ZERO + 1, 0), (f32(-1), ONE)],
    "copysign.f32 %d32, %a32, %b32": [(f32(-5), f32(2), f32(-2))],
    "testp.finite.f32 %dp, %a32": [(ONE, 1), (INF, 0), (NAN, 0)],
    "add.f16x2 %d32, %a32, %b32": [(0x3C003C00, 0x40001000, 0x42003C00)],
    "fma.rn.relu.f16 %d16, %a16, %b16, %c16": [(0xBC00, 0x3C00, 0, 0), (0x4000, 0x4000, 0, 0x4400)],
    # 1.5 * (1 + 2^-7) is a tie, which only the tiny term decides.
    "fma.rn.bf16 %d16, %a16, %b16, %c16": [
        (0x3FC0, 0x3F81, 0, 0x3FC2),
        (0x3FC0, 0x3F81, 0x8080, 0x3FC1),
    ],
    "max.bf16x2 %d32, %a32, %b32": [(0x7FFF3F80, 0xBF804000, 0xBF804000)],
}
COMPARISONS = {
    "setp.lt.s32 %dp, %a32, %b32": [(-1, 0, 1), (0, 0, 0)],
    "setp.lo.u64 %dp, %a64, %b64": [(-1, 0, 0), (0, -1, 1)],
    "setp.eq.b16 %dp, %a16, %b16": [(0x10005, 5, 1)],
    "setp.ne.f32 %dp, %a32, %b32": [(NAN, ONE, 0), (0, MINUS_ZERO, 0), (0, ONE, 1)],
    "setp.geu.f32 %dp, %a32, %b32": [(NAN, ONE, 1), (0, ONE, 0)],
    "setp.gt.ftz.f32 %dp, %a32, %b32": [(1, 0, 0)],
    "setp.nan.f64 %dp, %a64, %b64": [(0, f64(math.nan), 1), (0, 0, 0)],
    "setp.lt.and.s32 %ap|%dp, %a32, %b32, !%cp": [(2, 1, 0, 1), (2, 1, 1, 0), (1, 2, 0, 0)],
    "setp.lt.f16x2 %ap|%dp, %a32, %b32": [(0x00004000, 0x3C003C00, 1)],
    "set.lt.u32.f32 %d32, %a32, %b32": [(0, ONE, -1), (ONE, 0, 0)],
    "set.eq.f16x2.f16x2 %d32, %a32, %b32": [(0x40004000, 0x40000000, 0x3C000000)],
}
CONVERSIONS = {
    "cvt.s64.s32 %d64, %a32": [(-2, -2)],
    "cvt.u64.u16 %d64, %a16": [(-2, 0xFFFE)],
    "cvt.s32.s8 %d32, %a32": [(0x180, -128)],
    "cvt.sat.u8.s32 %d32, %a32": [(-1, 0), (300, 255)],
    "cvt.rni.s32.f32 %d32, %a32": [(f32(2.5), 2), (f32(-3.5), -4), (f32(3e9), 2**31 - 1), (NAN, 0)],
    "cvt.rzi.u32.f32 %d32, %a32": [(f32(2.9), 2), (f32(-5), 0)],
    "cvt.rmi.s64.f64 %d64, %a64": [(f64(-0.1), -1), (f64(math.nan), -(2**63))],
    "cvt.rpi.f32.f32 %d32, %a32": [(f32(1.1), f32(2)), (f32(-0.5), MINUS_ZERO)],
    "cvt.rn.f32.u64 %d32, %a64": [(-1, f32(2**64)), (2**24 + 1, f32(2**24))],
    "cvt.rp.f32.s32 %d32, %a32": [(2**24 + 1, f32(2**24 + 2)), (-(2**24) - 1, f32(-(2**24)))],
    "cvt.rz.f32.f64 %d32, %a64": [(f64(1e300), INF - 1)],
    "cvt.f64.f32 %d64, %a32": [(1, f64(2**-149))],
    "cvt.sat.f32.f32 %d32, %a32": [(f32(2), ONE), (NAN, 0)],
    "cvt.rn.f16.f32 %d16, %a32": [(f32(65519), 0x7BFF), (f32(65520), 0x7C00), (NAN, 0x7FFF)],
    "cvt.rz.f16.f32 %d16, %a32": [(f32(1e9), 0x7BFF), (f32(-1.9 * 2**-24), 0x8001)],
    "cvt.rn.f16.f64 %d16, %a64": [(f64(1 + 2**-11 + 2**-40), 0x3C01)],
    "cvt.rn.bf16.s32 %d16, %a32": [(-257, 0xC380), (259, 0x4382)],
    "cvt.rn.bf16x2.f32 %d32, %a32, %b32": [(ONE, f32(-2), 0x3F80C000)],
    "cvt.rn.relu.f16x2.f32 %d32, %a32, %b32": [(ONE, f32(-2), 0x3C000000)],
    "cvt.rna.tf32.f32 %d32, %a32": [(ONE + 0x1000, ONE + 0x2000)],
    "cvt.rn.satfinite.e4m3x2.f32 %d16, %a32, %b32": [
        (f32(1e3), f32(-(2**-9)), 0x7E81),
        (NAN, ONE, 0x7F38),
    ],
    "cvt.rn.satfinite.e5m2x2.f32 %d16, %a32, %b32": [(INF, ONE, 0x7B3C)],
    "cvt.rn.f16x2.e4m3x2 %d32, %a16": [(0x7EB8, 0x5F00BC00)],
}
# These put %a into the thread's own memory first.
MEMORY = {
    "ld.global.s8 %d32, [%own]": [(0x80, -128)],
    "ld.global.u16 %d64, [%own+2]": [(0xFEDC0000, 0xFEDC)],
    "ld.v2.u32 {%c32, %d32}, [%own]": [(7 << 32, 7)],
    "st.global.u8 [%own+1], %b32; ld.global.u32 %d32, [%own]": [(0, 0x1FF, 0xFF00)],
    "atom.global.add.u32 %d32, [%own], %b32": [(4, 5, 4)],
    **{
        f"{update}; ld.global.u32 %d32, [%own]": rows
        for update, rows in {
            "red.global.add.f32 [%own], %b32": [(ONE, ONE, f32(2)), (1, 1, 0)],
            "red.global.add.noftz.f16x2 [%own], %b32": [(0x3C000001, 0x3C000001, 0x40000002)],
            "red.global.min.s32 [%own], %b32": [(1, -1, -1)],
            "red.global.max.u32 [%own], %b32": [(1, -1, -1)],
            "red.global.inc.u32 [%own], %b32": [(2, 3, 3), (3, 3, 0)],
            "red.global.dec.u32 [%own], %b32": [(2, 3, 1), (0, 3, 3), (4, 3, 3)],
            "atom.global.cas.b32 %d32, [%own], %b32, %c32": [(1, 1, 9, 9), (1, 2, 9, 1)],
        }.items()
    },
}
# Each row is a lane.
WARPS = {
    "shfl.sync.down.b32 %d32|%dp, %a32, 1, 1, 3": [(5, 6), (6, 6)],
    "shfl.sync.up.b32 %c32|%dp, %a32, 1, 0, 3": [(5, 0), (6, 1)],
    "vote.sync.uni.pred %dp, %ap, 3": [(0, 1), (0, 1)],
    "vote.sync.ballot.b32 %d32, !%ap, 7": [(1, 6), (0, 6), (0, 6)],
    "match.all.sync.b64 %d32, %a64, 3": [(1, 0), (1 + (1 << 40), 0)],
    "redux.sync.min.s32 %d32, %a32, 3": [(-4, -4), (2, -4)],
    "mov.u32 %d32, %lanemask_lt": [(0,), (1,), (3,)],
    "mov.u32 %d32, 0; @%ap activemask.b32 %d32": [(1, 5), (0, 0), (1, 5)],
}
CASES = {**INTEGERS, **FLOATS, **COMPARISONS, **CONVERSIONS, **MEMORY, **WARPS}
HEADING = ".version 8.1\n.target sm_90\n.address_size 64\n"


def result_width(instruction):
    return re.search(r"%d(\d+|p)", instruction)[1]


def entry_for(instruction, name="check"):
    """Each thread has four words of 64 bits, for its sources and its result."""
    sources = "".join(
        f"ld.global.b64 %{it}64, [%own+{8 * index}]; cvt.u32.u64 %{it}32, %{it}64;"
        f"cvt.u16.u64 %{it}16, %{it}64; setp.ne.u64 %{it}p, %{it}64, 0;\n"
        for index, it in enumerate("abc")
    )
    width = result_width(instruction)
    widening = "selp.u64 %d64, 1, 0, %dp" if width == "p" else f"cvt.u64.u{width} %d64, %d{width}"
    return f"""
        .entry {name}(.param .u64 words) {{
          .reg .pred %ap, %bp, %cp, %dp; .reg .b16 %a16, %b16, %c16, %d16;
          .reg .b32 %a32, %b32, %c32, %d32, %x, %y; .reg .b64 %a64, %b64, %c64, %d64, %own;
          ld.param.u64 %own, [words]; mov.u32 %x, %tid.x; mov.u32 %y, %ctaid.x;
          mad.lo.u32 %x, %y, 256, %x; mad.wide.u32 %own, %x, 32, %own;
          {sources} {instruction}; {widening};
          st.global.b64 [%own+24], %d64;
        }}
    """


@pytest.fixture
def results_of(gpu, kernel):
    def run(instruction, sources):
        words = np.zeros((len(sources), 4), np.uint64)
        words[:, : sources.shape[1]] = sources
        tensor = gpu.tensor(words, "uint64")
        launch = kernel("check", ptx=HEADING + entry_for(instruction))
        launch(tensor, grid=-(-len(words) // 256), block=min(len(words), 256))
        return np.frombuffer(tensor.memory.read(), np.uint64)[3::4]

    return run


@pytest.mark.parametrize("instruction", CASES)
def test_results(results_of, instruction):
    rows = np.array([[value % 2**64 for value in row] for row in CASES[instruction]], np.uint64)
    mask = 2 ** int(result_width(instruction).replace("p", "1")) - 1
    actual = results_of(instruction, rows[:, :-1]).tolist()
    assert list(map(hex, actual)) == [hex(value & mask) for value in rows[:, -1].tolist()]


@pytest.mark.parametrize(("name", "dtype"), [("f16", "float16"), ("bf16", "bfloat16")])
def test_every_16_bit_float_and_the_ties_between_them(results_of, name, dtype):
    every = np.arange(2**16, dtype=np.uint16)
    exact = decode(every if dtype == "bfloat16" else every.view(dtype), dtype)
    wide = results_of(f"cvt.f32.{name} %d32, %a16", every[:, None]).astype(np.uint32)
    np.testing.assert_array_equal(wide.view(np.float32), exact)
    finite = exact[np.isfinite(exact)][::7]
    ties = (finite * (1 + 2.0 ** (-8 if dtype == "bfloat16" else -11))).astype(np.float32)
    for values in np.resize(ties, 8192), np.resize(np.nextafter(ties, 0)[::-1], 8192):
        expected = encode(values.astype(np.float64), dtype).view(np.uint16)
        for source, bits in (32, values.view(np.uint32)), (64, values.astype("f8").view(np.uint64)):
            actual = results_of(f"cvt.rn.{name}.f{source} %d16, %a{source}", bits[:, None])
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "instruction",
    ["sad.u32 %d32, %a32, %b32, %c32", "prmt.b32.f4e %d32, %a32, %b32, %c32", "mov.u32 %d32, %pm0"],
    ids=["opcode", "modifier", "register"],
)
def test_what_is_unknown_is_an_error(results_of, instruction):
    with pytest.raises(DriverError, match="NOT_SUPPORTED: the simulator does not know"):
        results_of(instruction, np.zeros((1, 1)))


def test_the_assembler_accepts_every_case(tmp_path):
    entries = [entry_for(case, f"case{index}") for index, case in enumerate(CASES)]
    (tmp_path / "cases.ptx").write_text(HEADING + "".join(entries))
    command = [toolchains.nvcc().with_name("ptxas"), "-arch=sm_90", "-O0", "cases.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
