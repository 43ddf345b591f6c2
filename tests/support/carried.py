"""DeepSpeed, ColossalAI and what they import, as one small file for a machine with no network."""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from support.frameworks import COLOSSALAI, COLOSSALAI_OPTIONS, DEEPSPEED, DEEPSPEED_NEEDS, unpacked
from support.toolchains import ROOT, packages

ARCHIVE = ROOT / "dist/frameworks.tar.xz"
ZERO_CASES = ["2 device float32", "2 offload float32", "3 device bfloat16", "3 offload bfloat16"]

_NEEDS = [*DEEPSPEED_NEEDS, "rich", "transformers==4.57.6"]
# The machine has NumPy, and the others are large and never loaded.
_LEFT_OUT = shutil.ignore_patterns(
    "numpy", "numpy.libs", "numpy-*", "hf_xet*", "libbitsandbytes_*[0-9]*", "__pycache__"
)


def pack(python_version, archive=ARCHIVE):
    wheels = "--python-version", python_version
    folders = [
        unpacked("deepspeed", DEEPSPEED),
        unpacked("colossalai", COLOSSALAI),
        packages(f"carried-{python_version}", *wheels, *_NEEDS),
        packages("colossalai-options", "--no-deps", *COLOSSALAI_OPTIONS),
    ]
    archive.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        Path(site, "python-version").write_text(python_version)
        for folder in folders:
            shutil.copytree(folder, site, ignore=_LEFT_OUT, dirs_exist_ok=True)
        with tarfile.open(archive, "w:xz", preset=1) as packed:
            packed.add(site, ".")
    return archive


def unpack(archive, site):
    with tarfile.open(archive) as packed:
        packed.extractall(site, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    packed_for, running = (site / "python-version").read_text(), "{}.{}".format(*sys.version_info)
    assert packed_for == running, f"make {archive} again, with --pack-frameworks {running}"
    return site


def train(node, site, folder, script, *arguments):
    command = sys.executable, ROOT / "tests/gpu/scripts" / script, *arguments
    built = folder / "built"
    variables = {"PYTHONPATH": site, "TORCH_EXTENSIONS_DIR": built, "TRITON_CACHE_DIR": folder}
    result = node.run(
        sys.executable, "-m", "opkiln", "run", "--", *command, cwd=folder, **variables
    )
    assert "opkiln does not recognise" not in result.stderr
    assert not list(built.rglob("*.so"))
