"""Real frameworks, installed on first use as folders for PYTHONPATH, over this Python's torch."""

import os
import sys
from pathlib import Path

from support.toolchains import packages

DEEPSPEED = "0.20.3"
COLOSSALAI = "0.5.0"

# What each imports, other than torch, NumPy and transformers.
_DEEPSPEED_NEEDS = ["einops", "hjson", "msgpack", "psutil", "py-cpuinfo", "pydantic", "tqdm"]
_COLOSSALAI_NEEDS = ["click", "contexttimer", "einops", "fabric", "psutil", "rich"]
_COLOSSALAI_OPTIONS = ["accelerate==1.16.0", "bitsandbytes==0.50.2", "galore-torch", "peft==0.22.0"]


def search_path(*folders):
    return os.pathsep.join(map(str, folders))


def release(name, version):
    return packages(f"{name}-{version}", "--no-deps", f"{name}=={version}")


def deepspeed_environment(extensions, version=DEEPSPEED):
    """Variables under which this Python imports DeepSpeed, which builds into `extensions`."""
    needs = packages("deepspeed-needs", *_DEEPSPEED_NEEDS)
    return {
        "PYTHONPATH": search_path(release("deepspeed", version), needs),
        "PATH": search_path(Path(sys.executable).parent, os.environ["PATH"]),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(extensions),
    }


def colossalai_path(version):
    folders = [release("colossalai", version), packages("colossalai-needs", *_COLOSSALAI_NEEDS)]
    if version == COLOSSALAI:
        folders.append(packages("colossalai-options", "--no-deps", *_COLOSSALAI_OPTIONS))
    return search_path(*folders)


def trainers_path():
    """Lightning, and accelerate, which transformers' Trainer needs too."""
    names = [
        "pytorch-lightning==2.6.6",
        "lightning-utilities",
        "torchmetrics",
        "accelerate==1.16.0",
    ]
    return search_path(packages("trainers", "--no-deps", *names, "psutil"))
