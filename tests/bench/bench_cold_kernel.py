"""LayerNorm's kernels for one dtype from an empty store, against the same in a torch extension."""

import json
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from harness import report, timed
from support import toolchains
from support.machine_code import KERNELS, include_dirs
from support.node import Node
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

# What a training step launches for bfloat16 rows of 4096.
VARIANTS = [
    "opkiln::norm::forward<true,opkiln::bfloat16,opkiln::bfloat16,8,4,1024>",
    "opkiln::norm::backward<true,opkiln::bfloat16,opkiln::bfloat16,8,4,1,512,false>",
    "opkiln::norm::add_partials<float>",
]


def ours(folder, sources):
    """Includes starting the command and the daemon."""
    op = shutil.copytree(KERNELS, folder / "kernels") / "norms/layer_norm"
    settings = {"sources": sources, "includes": ["..", "../../common"], "variants": VARIANTS}
    (op / "op.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    node = Node(folder, OPKILN_NVRTC=toolchains.nvrtc("13.0"))
    seconds = timed(lambda: node.opkiln("prewarm", op, "--arch", "9.0"))()
    node.stop()
    return seconds


def extension(folder):
    source = folder / "extension.cu"
    addresses = ", ".join(f"(void*)&{variant}" for variant in VARIANTS)
    source.write_text(
        f'#include <torch/extension.h>\n#include "layer_norm/kernels.cu"\n'
        f"void* kernels[] = {{{addresses}}};\n"
    )
    folders = [*include_dirs("layer_norm"), sysconfig.get_path("include")]
    command = [toolchains.nvcc(), "-c", source, "-o", folder / "extension.o", "-arch=sm_90"]
    command += [
        "-std=c++20",
        "-w",
        *COMMON_NVCC_FLAGS,
        *(f"-I{f}" for f in [*folders, *include_paths()]),
    ]
    return timed(lambda: subprocess.run(command, check=True))()


def main():
    cases = {"kernels": ["kernels.cu"], "kernels and CPU code": ["kernels.cu", "layer_norm.cpp"]}
    samples = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as temporary:
        # nvcc takes a minute, so it runs once, in the middle of our rounds.
        for index in range(6):
            if index == 3:
                theirs = extension(Path(temporary))
            for case, sources in cases.items():
                samples[case].append(ours(Path(tempfile.mkdtemp(dir=temporary)), sources))
    for case, target in zip(cases, [50, None]):
        seconds = statistics.median(samples[case])
        report(f"cold LayerNorm {case}, sm_90", seconds, "nvcc with torch's header", theirs, target)


main()
