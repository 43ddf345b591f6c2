"""One file with all that the GPU tests need on a machine with no network, and its trainings."""

import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support.frameworks import COLOSSALAI, COLOSSALAI_OPTIONS, DEEPSPEED, DEEPSPEED_NEEDS, unpacked
from support.toolchains import ROOT, packages

ZERO_CASES = ["2 device float32", "2 offload float32", "3 device bfloat16", "3 offload bfloat16"]
# For the file and the tree together.
LIMIT = 64 << 20

_THIS_PYTHON = "{}.{}".format(*sys.version_info)
_NEEDS = [*DEEPSPEED_NEEDS, "rich", "transformers==4.57.6"]
_TOOLS = ["execnet", "expecttest", "pytest-timeout", "pytest-xdist"]
# The machine has NumPy, and the others are large and never loaded.
_LEFT_OUT = shutil.ignore_patterns(
    "numpy", "numpy.libs", "numpy-*", "hf_xet*", "libbitsandbytes_*[0-9]*", "__pycache__"
)
# Those of transformers' models that the frameworks and tests/frameworks/test_swap_norms.py import.
_MODELS = {"__init__.py", "auto", "bloom", "encoder_decoder", "gemma", "gemma2", "gemma3", "gpt2"}
_MODELS |= {"llama", "mistral", "qwen2", "qwen3", "siglip", "t5"}


def _left_out(folder, names):
    if folder.endswith("transformers/models"):
        return set(names) - _MODELS
    return _LEFT_OUT(folder, names)


def gather_frameworks(site, python_version=_THIS_PYTHON, site_of_needs=None):
    """Puts DeepSpeed, ColossalAI and what they import in a folder for PYTHONPATH."""
    needs = packages(f"carried-{python_version}", "--python-version", python_version, *_NEEDS)
    for folder, target in [
        (unpacked("deepspeed", DEEPSPEED), site),
        (unpacked("colossalai", COLOSSALAI), site),
        (packages("colossalai-options", "--no-deps", *COLOSSALAI_OPTIONS), site),
        (needs, site_of_needs or site),
    ]:
        shutil.copytree(folder, target, ignore=_left_out, dirs_exist_ok=True)
    return site


def size_of_tree():
    listing = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT)
    paths = [ROOT / os.fsdecode(name) for name in listing.split(b"\0") if name]
    return sum(path.stat().st_size for path in paths if path.is_file())


def pack(wheel, python_version, archive):
    """The wheel goes in unpacked, since xz then makes it a fifth smaller."""
    archive.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "python-version").write_text(python_version)
        # Other tests need transformers too, but must not find the frameworks.
        gather_frameworks(Path(folder, "frameworks"), python_version, Path(folder, "site"))
        install = [Path(sys.executable).with_name("uv"), "pip", "install", "-q", "--no-deps"]
        target = "--python-version", python_version, "--target", Path(folder, "site")
        subprocess.run([*install, "--link-mode=copy", *target, wheel, *_TOOLS], check=True)
        filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 1}]
        with lzma.open(archive, "w", filters=filters) as compressed:  # noqa: SIM117
            with tarfile.open(fileobj=compressed, mode="w") as packed:
                packed.add(folder, ".")


def train(node, site, folder, script, *arguments):
    command = sys.executable, ROOT / "tests/gpu/scripts" / script, *arguments
    built = folder / "built"
    variables = {"PYTHONPATH": site, "TORCH_EXTENSIONS_DIR": built, "TRITON_CACHE_DIR": folder}
    result = node.run(
        sys.executable, "-m", "opkiln", "run", "--", *command, cwd=folder, **variables
    )
    assert "opkiln does not recognise" not in result.stderr
    assert not list(built.rglob("*.so"))
