"""Real frameworks, installed on first use as folders for PYTHONPATH, over this Python's torch."""

import os
import sys
from pathlib import Path

from support.installs import sdist
from support.toolchains import installed, packages, python_38

DEEPSPEED = "0.20.3"
COLOSSALAI = "0.5.0"
MEGATRON = "0.16.1"

# What each imports, other than torch, NumPy and transformers.
DEEPSPEED_NEEDS = ["einops", "hjson", "msgpack", "psutil", "py-cpuinfo", "pydantic", "tqdm"]
COLOSSALAI_NEEDS = ["click", "contexttimer", "einops", "fabric", "psutil", "rich"]
COLOSSALAI_OPTIONS = ["accelerate==1.16.0", "bitsandbytes==0.50.2", "galore-torch", "peft==0.22.0"]
_OLD_OPTIONS = ["tensorboardX==1.8", "protobuf<3.21", "six"]


def search_path(*folders):
    return os.pathsep.join(map(str, folders))


def release(name, version):
    return packages(f"{name}-{version}", "--no-deps", f"{name}=={version}")


def unpacked(name, version):
    """The package from a release's sdist. An install has the same files, and takes far longer."""
    only_package = "--strip-components=1", f"{name}-{version}/{name}"
    unpack = f'mkdir "$0" && tar -xzf "{sdist(name, version)}" -C "$0" {" ".join(only_package)}'
    return installed(f"{name}-{version}-unpacked", ["sh", "-c", unpack])


def old_stack():
    """Python 3.8, which has no opkiln installed, and a folder with torch 1.12 for CUDA 10.2."""
    python = python_38()
    needs = "click contexttimer einops fabric hjson ninja numpy packaging psutil py-cpuinfo"
    needs += " pydantic<2 pynvml rich safetensors setuptools torch==1.12.1 tqdm"
    extras = packages("torch-1.12-extras", "--python", python, "--no-deps", *_OLD_OPTIONS)
    return python, search_path(packages("torch-1.12", "--python", python, *needs.split()), extras)


def deepspeed_environment(extensions, version=DEEPSPEED):
    """Variables under which this Python imports DeepSpeed, which builds into `extensions`."""
    needs = packages("deepspeed-needs", *DEEPSPEED_NEEDS)
    return {
        "PYTHONPATH": search_path(unpacked("deepspeed", version), needs),
        "PATH": search_path(Path(sys.executable).parent, os.environ["PATH"]),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(extensions),
    }


def colossalai_path(version):
    folders = [unpacked("colossalai", version), packages("colossalai-needs", *COLOSSALAI_NEEDS)]
    if tuple(map(int, version.split("."))) >= (0, 3, 7):
        folders.append(packages("colossalai-options", "--no-deps", *COLOSSALAI_OPTIONS))
    return search_path(*folders)


def megatron_path():
    return search_path(release("megatron-core", MEGATRON))


def trainers_path():
    """Lightning, and accelerate, which transformers' Trainer needs too."""
    names = [
        "pytorch-lightning==2.6.6",
        "lightning-utilities",
        "torchmetrics",
        "accelerate==1.16.0",
    ]
    return search_path(packages("trainers", "--no-deps", *names, "psutil"))
