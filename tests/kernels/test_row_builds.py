"""The row ops' variants, their machine code, and their CPU code for each target."""

import itertools
import platform
import re
from pathlib import Path

import numpy as np
import opkiln
import pytest
from support.machine_code import KERNELS, compile_variant, variants
from support.norms import NORMS

TESTS = str(Path(__file__).parents[1])


@pytest.mark.parametrize("name", [*NORMS, "softmax"])
def test_the_variants_are_exactly_what_calls_can_launch(name):
    source = Path(__file__).with_name("row_launches.cpp")
    op = opkiln.load_op(source, include_dirs=[KERNELS.parent, KERNELS / "common"])
    text, launched = np.zeros(1 << 20, np.uint8), set()
    widths = [2**power + step for power in range(19) for step in (0, 1, 4, 8)]
    for width, aligned, shared_kib in itertools.product(widths, [True, False], [48, 99, 227]):
        rows = 1 if shared_kib == 99 else 2**33 // width
        if name == "softmax":
            size = op.softmax_launches(text, rows, width, aligned)
        else:
            size = op.launches(text, name == "layer_norm", rows, width, aligned, shared_kib << 10)
        launched.update(text[:size].tobytes().decode().splitlines())
    assert launched == set(variants(name))


# RMSNorm's kernels are LayerNorm's with less in their registers. Only a row's statistics and a
# gate move singly, a mask has a byte for each element of a pack, and four halves are two words.
@pytest.mark.extended
@pytest.mark.parametrize(
    "name, most_narrow",
    [("layer_norm", 3), ("softmax", 4), pytest.param("rms_norm", 3, marks=pytest.mark.slow)],
)
def test_no_spills_and_whole_packs_on_the_aligned_path(name, most_narrow):
    faults = []
    for variant in variants(name):
        ptx, _, _, local_bytes = compile_variant(name, variant)
        if local_bytes:
            faults.append(f"{variant} uses {local_bytes} bytes of local memory")
        if re.search(r"(half|bfloat16|float),[48],", variant):
            accesses = re.findall(r"\b(?:ld|st)\.global\.(?:nc\.)?(\S+)", ptx)
            whole = (
                r"v[24]\.\w32"
                if re.search(r"(half|bfloat16),(float,)?4,", variant)
                else r"v4\.\w32"
            )
            narrow = [access for access in accesses if not re.fullmatch(whole, access)]
            if not accesses or len(narrow) > most_narrow:
                faults.append(f"{variant} has the accesses {narrow}")
    assert not faults


@pytest.mark.extended
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other targets are x86's")
@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(node, cpu):
    code = """
        from support.devices import Cpu
        from support import softmax
        from support.norms import NORMS, Case, FusedCase

        for norm in NORMS:
            for dtype in ("float16", "bfloat16", "float32", "float64"):
                for width in (1, 3, 4, 9, 1001, 70_000):
                    Case(Cpu(), norm, 3, width, dtype).check()
                    Case(Cpu(), norm, 3, width, "float32", y=dtype).check(from_output=True)
                    FusedCase(Cpu(), norm, 2, 2, width, dtype, residual=dtype).check()
                    softmax.Case(Cpu(), (3, width), dtype, mask=(3, width), causal=True).check()
    """
    node.python(code, OPKILN_CPU=cpu, PYTHONPATH=TESTS)


def test_cpu_gradients_do_not_depend_on_the_number_of_threads(shared_node):
    code = """
        from support.devices import Cpu
        from support.norms import NORMS, Case

        for norm in NORMS:
            case = Case(Cpu(), norm, 1000, 600)
            case.check()
            print(case.read("dweight").tobytes().hex())
    """
    runs = [shared_node.python(code, OMP_NUM_THREADS=n, PYTHONPATH=TESTS) for n in (1, 2, 5)]
    assert len({run.stdout for run in runs}) == 1
