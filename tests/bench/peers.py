"""Other projects' ops, installed from their packages on first use and kept."""

import functools
import importlib.util
import os
import subprocess
import sys

import torch
from support.frameworks import deepspeed_environment
from support.toolchains import HOME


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
