"""Other projects' ops, installed from their packages on first use and kept."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch
from support.toolchains import HOME, installed

# What DeepSpeed imports, other than torch and NumPy.
_DEEPSPEED_NEEDS = ["einops", "hjson", "msgpack", "psutil", "py-cpuinfo", "pydantic", "tqdm"]


def deepspeed_environment(extensions):
    """Variables under which this Python imports DeepSpeed, which builds into `extensions`."""
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "-q"]
    folders = [
        installed("deepspeed", [*install, "--no-deps", "deepspeed", "-t"]),
        installed("deepspeed-needs", [*install, *_DEEPSPEED_NEEDS, "-t"]),
    ]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(extensions),
    }


@functools.cache
def deepspeed_cpu_adam():
    """The module that DeepSpeed's own builder makes for this machine."""
    capability = torch.backends.cpu.get_cpu_capability()
    extensions = HOME / f"deepspeed-ops-{torch.__version__}-{capability}"
    library = extensions / "cpu_adam" / "cpu_adam.so"
    if not library.exists():
        print("building DeepSpeed's cpu_adam, once", flush=True)
        build = "from deepspeed.ops.op_builder import CPUAdamBuilder as B; B().load(verbose=False)"
        environment = {**os.environ, **deepspeed_environment(extensions)}
        subprocess.run([sys.executable, "-c", build], env=environment, check=True)
    spec = importlib.util.spec_from_file_location("cpu_adam", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
