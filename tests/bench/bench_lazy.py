"""flash-attn with --lazy, for one GPU target and with an empty cache. It takes 15 CPU minutes.

Its whole build takes hours, so that is extrapolated from one file of each of its three families.
With BENCH_ALL_FILES=1 the background build runs to its end instead, and is timed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from harness import duration, report
from support.driver import SIMULATE
from support.installs import Installer, sdist

FILES_PER_FAMILY = 24  # Of forward, backward and split forward kernels.
SPLIT_FILE = "csrc/flash_attn/src/flash_fwd_split_hdim128_bf16_causal_sm80.cu"
# Runs a command, and prints the CPU time of all that it started, its daemon's compilers included.
CPU_TIME = """
import contextlib, ctypes, os, resource, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
status = subprocess.call(sys.argv[2:])
subprocess.call([sys.argv[1], "-m", "opkiln", "daemon", "stop"])
with contextlib.suppress(ChildProcessError):
    while os.wait():
        pass
print(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
sys.exit(status)
"""
UNTIL_WHOLE = """
import pathlib, subprocess, sys, sysconfig, time
subprocess.check_call([sys.executable, "-c", "import flash_attn"])
[lazy] = pathlib.Path(sysconfig.get_path("platlib")).glob("*.lazy-*")
while (lazy / "plan.json").exists():
    for failure in lazy.glob("built/*.failed"):
        sys.exit(failure.read_text())
    time.sleep(10)
"""
TRAINING_STEP = """
import torch
from flash_attn import flash_attn_func
shape = (2, 2048, 8, 128)
q, k, v = (torch.zeros(shape, dtype=torch.bfloat16, device="cuda").requires_grad_() for _ in "qkv")
out = flash_attn_func(q, k, v, causal=True)
out.backward(torch.zeros_like(out))
"""


def cpu_seconds(user, *command, **options):
    done = user.run(sys.executable, "-c", CPU_TIME, user.interpreter, *command, **options)
    print(done.stderr, end="", file=sys.stderr, flush=True)
    return float(done.stdout.split()[-1])


def train(user):
    log = user.folder / "launches"
    log.unlink(missing_ok=True)
    command = [SIMULATE, user.interpreter, "-c", TRAINING_STEP]
    seconds = cpu_seconds(user, *command, SIMULATOR_LAUNCHES="run-or-drop", SIMULATOR_LOG=log)
    kernels = " ".join(json.loads(line).get("kernel", "") for line in log.read_text().splitlines())
    assert "flash_fwd_kernel" in kernels and "flash_bwd_dq_dk_dv" in kernels, kernels
    return seconds


def build_split_file(user):
    entry = f'version = 1\n[[package]]\nname = "flash-attn"\nfiles = ["{SPLIT_FILE}"]\n'
    prewarm = ["-m", "opkiln", "prewarm", "--file", user.write("split.toml", entry)]
    return cpu_seconds(user, user.interpreter, *prewarm, OPKILN_CACHE_DIR=user.folder / "other")


def build_the_rest(user):
    jobs = len(os.sched_getaffinity(0))
    seconds = cpu_seconds(user, user.interpreter, "-c", UNTIL_WHOLE, OPKILN_LAZY_JOBS=jobs)
    user.run(user.interpreter, "-m", "opkiln", "explain", "flash-attn")
    train(user)
    return seconds


def measure(user):
    user.offer(sdist("flash-attn", "2.8.3.post2"))
    user.env.update(TORCH_CUDA_ARCH_LIST="9.0", OPKILN_LAZY_JOBS="0")
    own = [user.interpreter, "-m", "opkiln"]
    install = cpu_seconds(user, *own, "install", "--lazy", "--no-deps", "flash-attn")
    imported = install + cpu_seconds(user, user.interpreter, "-c", "import flash_attn")
    print(f"until it imports: {duration(imported)}", flush=True)
    first_step = train(user)
    both = first_step - train(user)
    print(f"the first step: {duration(first_step)}, its two files: {duration(both)}", flush=True)
    if os.environ.get("BENCH_ALL_FILES") == "1":
        whole, peer = install + both + build_the_rest(user), "the whole build"
    else:
        whole = install + FILES_PER_FAMILY * (both + build_split_file(user))
        peer = "the whole build, extrapolated from 3 of its 72 files,"
    report("flash-attn until it imports", imported, peer, whole, 100)
    report("until a forward and a backward launch", install + first_step, peer, whole, 20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(Installer(Path(folder)))
