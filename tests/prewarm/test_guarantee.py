"""After prewarm a job compiles nothing, and a miss names a command that mends it."""

import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import opkiln
import pytest
from prewarm.ops import JOB, NO_TOOLS, ON_THE_GPU, gpu_of, write_op
from support import driver, toolchains

# With this, each node builds kernels that the simulator can run.
pytestmark = pytest.mark.usefixtures("driver")

CPU_ADAM = """
        import opkiln
        from support import optim
        from support.devices import Cpu

        options = dict(step=3, lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2)
        for dtype in ("float16", "bfloat16", "float32"):
            operands = optim.Operands(Cpu(), dict.fromkeys("pgmv", dtype), [1, 1001])
            opkiln.load_op("cpu_adam").step(**operands.tensors, **options)
            operands.expect(optim.adam, **options)
"""
BUILT_INS = """
        import itertools
        from support.devices import SimulatedGpu
        from support.driver import Driver
        from support import softmax
        from support.norms import NORMS, Case, FusedCase

        fused = opkiln.load_op("fused_optim")
        optimizers = {
            "adam": ("pgmv", options),
            "lamb": ("pgmv", options),
            "sgd": ("pgm", dict(lr=0.1, momentum=0.8)),
            "lion": ("pgm", dict(lr=0.1, beta1=0.81234, beta2=0.95, weight_decay=0.2)),
            "adagrad": ("pgv", dict(lr=0.1, eps=1e-3, weight_decay=0.2)),
        }
        dtypes = ("float16", "bfloat16", "float32", "float64")
        for device, dtype in itertools.product([Cpu(), SimulatedGpu(Driver())], dtypes):
            for name, (arguments, settings) in optimizers.items():
                operands = optim.Operands(device, dict.fromkeys(arguments, dtype), [1, 1001])
                fused[name](**operands.tensors, **settings)
                operands.expect(getattr(optim, name), **settings)
            widths = (1, 7, 256, 1001, 4096, 12288, 32768, 70_001)
            for norm, width, weight in itertools.product(NORMS, widths, {dtype, "float32"}):
                if dtype != "float64" or weight == dtype:
                    Case(device, norm, 2, width, dtype, weight=weight).check()
                    FusedCase(device, norm, 2, 1, width, dtype, residual=weight).check()
            for width in widths:
                softmax.Case(device, (2, width), dtype, mask=(width,)).check()
"""


def follow_advice(node, job, **options):
    """Runs the job, and each command that it suggests, until it succeeds. Returns the misses."""
    misses = []
    while (result := node.python(job, status=None, **options, **NO_TOOLS)).returncode:
        miss = re.search(r"Error: (.*) is not in the cache .* `(.*)` where", result.stderr)
        assert miss and miss[1] not in misses, result.stderr
        misses.append(miss[1])
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        node.run("sh", "-c", miss[2], cwd="/", PATH=path)
    return misses


def assert_runs_after_prewarm(node, job, *arguments, **variables):
    node.opkiln("prewarm", *arguments)
    compiles = node.stats()["compiles"]
    node.opkiln("prewarm", *arguments, "--check", **NO_TOOLS)
    node.python(job, **variables, **NO_TOOLS)
    assert node.stats()["compiles"] == compiles


def test_a_prewarmed_job_needs_no_tools(node, op):
    matrix = [op, "cpu_adam", "--arch=8.0", "--cuda=13.0"]
    assert_runs_after_prewarm(node, JOB + CPU_ADAM, *matrix, **gpu_of("8.6"))


def test_an_imported_bundle_serves_a_read_only_store_with_no_tools(node, make_node, op, team):
    key, bundle = team["OPKILN_SIGNING_KEY"], node.folder / "ops.bundle"
    node.opkiln("prewarm", op, "cpu_adam", "--arch=7.5;8.0", "--cuda=13.0")
    node.opkiln("export", bundle, OPKILN_SIGNING_KEY=key)
    slim = make_node(OPKILN_TRUSTED_KEYS=key.with_suffix(".pub"))
    slim.opkiln("import", bundle, **NO_TOOLS)
    write_op(slim)
    script = 'mount --bind -o ro "$OPKILN_CACHE_DIR" "$OPKILN_CACHE_DIR" && exec "$@"'
    job = sys.executable, "-c", textwrap.dedent(JOB + CPU_ADAM)
    variables = {**NO_TOOLS, **gpu_of("8.6"), "OPKILN_IDLE_TIMEOUT": 1}
    slim.run("unshare", "-rm", "sh", "-c", script, "-", *job, **variables)


def test_a_team_store_gives_no_code_to_a_driver_that_is_too_old(node, make_node, op, team):
    node.opkiln("prewarm", op, "--arch=8.6", OPKILN_NVRTC=toolchains.nvrtc("12.9"), **team)
    trusted = team["OPKILN_SIGNING_KEY"].with_suffix(".pub")
    reader = make_node(OPKILN_REMOTE=team["OPKILN_REMOTE"], OPKILN_TRUSTED_KEYS=trusted)
    write_op(reader)
    for _ in ("from the team store", "from the copy that the newer driver fetched"):
        miss = reader.python(JOB, status=1, **gpu_of("8.6", "11.4"), **NO_TOOLS).stderr
        assert "is not in the cache" in miss and "--cuda 11.4" in miss
        reader.python(JOB, **gpu_of("8.6", "12.0"), **NO_TOOLS)


def test_another_installation_user_and_folder_hit(node, op):
    node.opkiln("prewarm", op, "cpu_adam", "--arch=9.0", OPKILN_NVRTC=toolchains.nvrtc("13.0"))
    compiles = node.stats()["compiles"]
    site = node.folder / "other/venv"
    shutil.copytree(Path(opkiln.__file__).parent, site / "opkiln", ignore=lambda *_: ["tests"])
    nvrtc = shutil.copytree(toolchains.nvrtc("13.0").parent, site / "nvrtc")
    elsewhere = {"OPKILN_NVRTC": nvrtc / "libnvrtc.so.13", "HOME": site, "USER": "other"}
    moved = shutil.move(op, site / "moved")
    node.run(site / "opkiln/bin/opkiln", "prewarm", moved, "cpu_adam", "--arch=9.0", **elsewhere)
    assert node.stats()["compiles"] == compiles


def test_a_miss_says_which_part_of_the_key_differs(node, op):
    node.opkiln("prewarm", op, "--arch=9.0", "--define", "VALUE=2")
    job = 'import opkiln; opkiln.load_op("./op", defines={"VALUE": 3})'
    assert "defines -DVALUE=3, was -DVALUE=2" in node.python(job, status=1, **NO_TOOLS).stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_all_built_ins_with_every_dtype(node):
    assert_runs_after_prewarm(node, CPU_ADAM + BUILT_INS, "--arch=9.0", **driver.environment("9.0"))


def test_the_advice_covers_options_quoting_and_unlisted_templates(node, op):
    node.write("it's $HOME/a.h", "#define A 1")
    node.write("near/b.h", "#define B 2")
    node.write("op/host.cpp", '#include <a.h>\n#include <b.h>\nextern "C" int n() { return A+B; }')
    job = f"""{ON_THE_GPU}
        op = opkiln.load_op("./op", defines={{"NOTE": '"a b;c"'}}, include_dirs=["it's $HOME"],
                            flags=["-I", "near", "-O1"])
        op["fill<float, (1 << 3)>"][1, 4](x)
        assert (op.n(), *gpu.read(x)) == (3, *[8] * 4)
    """
    host, kernel = follow_advice(node, job, **gpu_of())
    assert host.startswith("op for ") and kernel == "op fill<float,(1<<3)> for sm_90"


def test_the_advice_covers_inline_sources(node):
    job = """
        import opkiln
        assert opkiln.load_op("n.cpp", source='extern "C" int n() { return 3; }').n() == 3
    """
    assert len(follow_advice(node, job)) == 1


def test_a_torch_extension_is_recorded_and_prewarmed(make_node, node):
    node.write("plain.cpp", 'extern "C" int n() { return N; }')
    job = """
        import ctypes, opkiln.torch
        flags = dict(extra_cflags=["-DN=6"], is_python_module=False)
        assert ctypes.CDLL(opkiln.torch.load("plain", ["plain.cpp"], **flags)).n() == 6
    """
    listed = node.folder / "ops.toml"
    variables = {"cwd": node.folder, "TORCH_EXTENSIONS_DIR": node.folder, **NO_TOOLS}
    miss = node.python(job, status=1, OPKILN_RECORD=listed, **variables).stderr
    (suggested,) = re.findall(r"`opkiln prewarm --file (\S+)`", miss)
    assert Path(suggested).read_text() == listed.read_text()
    fresh = make_node()
    fresh.opkiln("prewarm", "--file", listed)
    fresh.opkiln("prewarm", "--file", listed, "--check")
    fresh.python(job, **variables)
