"""Every NVRTC builds the built-in ops' kernels, with no CUDA header."""

import json
import re
import shutil

import pytest
import tomllib
from support import toolchains
from support.machine_code import BUILT_INS, KERNELS

pytestmark = pytest.mark.extended

DESCRIPTIONS = {
    path.parent.name: tomllib.loads(path.read_text()) for path in KERNELS.glob("*/*/op.toml")
}
GPU_OPS = sorted(name for name, description in DESCRIPTIONS.items() if "variants" in description)

# Between them: the oldest and newest GPUs, and those with and without bf16 instructions.
COMPILERS = [
    pytest.param("10.2", "6.0", "compute_60", marks=pytest.mark.slow),
    ("11.8", "7.0", "sm_70"),
    ("12.9", "12.0", "sm_120"),
    ("13.0", "9.0", "sm_90"),
]


def with_one_variant_of_each_template(folder):
    """Copies of the built-ins' device code."""
    shutil.copytree(KERNELS, folder)
    copies = {name: folder / BUILT_INS[name].relative_to(KERNELS) for name in GPU_OPS}
    wanted = set()
    for name in GPU_OPS:
        description = dict(DESCRIPTIONS[name])
        firsts = [re.sub(r"\{([^,}]*)[^}]*\}", r"\1", each) for each in description["variants"]]
        description["variants"] = list({each.split("<")[0]: each for each in firsts[::-1]}.values())
        description["sources"] = [each for each in description["sources"] if each.endswith(".cu")]
        lines = [f"{key} = {json.dumps(value)}" for key, value in description.items()]
        (copies[name] / "op.toml").write_text("\n".join(lines).replace('": ', '" = '))
        wanted |= {each.replace(" ", "") for each in description["variants"]}
    return list(copies.values()), wanted


def built(node, target):
    rows = node.report("ls")
    return {(row["toolchain"], row["variant"]) for row in rows if row["target"] == target}


@pytest.mark.parametrize(("version", "arch", "target"), COMPILERS)
def test_one_variant_of_each_template(node, bare_nvrtc, version, arch, target):
    ops, variants = with_one_variant_of_each_template(node.folder / "kernels")
    node.opkiln("prewarm", *ops, "--arch", arch, OPKILN_NVRTC=bare_nvrtc(version))
    assert built(node, target) >= {(f"NVRTC {version}", variant) for variant in variants}


@pytest.mark.slow
def test_one_variant_of_each_template_with_nvcc(node):
    ops, variants = with_one_variant_of_each_template(node.folder / "kernels")
    node.opkiln("prewarm", *ops, "--arch", "9.0", OPKILN_NVCC=toolchains.nvcc())
    assert built(node, "sm_90") >= {("nvcc 13.0", variant) for variant in variants}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("version", "arch", "target"), COMPILERS)
def test_every_variant(node, bare_nvrtc, version, arch, target):
    node.opkiln("prewarm", *GPU_OPS, "--arch", arch, OPKILN_NVRTC=bare_nvrtc(version))
    node.opkiln("prewarm", *GPU_OPS, "--arch", arch, "--check", OPKILN_NVRTC=bare_nvrtc(version))
    assert {toolchain for toolchain, _ in built(node, target)} == {f"NVRTC {version}"}
