"""causal-conv1d from its sdist. These builds take minutes each, so they are timed once."""

import tarfile
import tempfile
import time
from pathlib import Path

from harness import report
from support.installs import Installer, sdist

PACKAGE = sdist("causal-conv1d", "1.7.0")
# What its setup.py gives nvcc 13.
TARGETS = [75, 80, 87, 90, 100, 120, 103, 110, 121]
FLAGS = "-O3 -std=c++20 --expt-relaxed-constexpr --expt-extended-lambda --use_fast_math -lineinfo"


def seconds(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def compare_targets(user):
    with tarfile.open(PACKAGE) as archive:
        archive.extractall(user.folder)
    (source,) = user.folder.glob("causal*/csrc/causal_conv1d_fwd.cu")
    nvcc = Path(user.own("toolkit", "path").stdout.strip(), "bin/nvcc")
    targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in TARGETS]
    command = [nvcc, *FLAGS.split(), "--threads", "4", *targets, f"-I{user.site}/torch/include"]
    ours = seconds(user.own, "cc", *command, "-c", source, _OPKILN_GPUS="sm_86")
    theirs = seconds(user.run, *command, "-c", source)
    report("its forward kernels for one GPU", ours, "nine targets", theirs, 4)


def compare_installs(first, second, team):
    first.opkiln("keygen", team / "ci")
    store = {"OPKILN_REMOTE": f"file://{team}/store", "OPKILN_TRUSTED_KEYS": team / "ci.pub"}
    for user in (first, second):
        user.offer(PACKAGE)
        user.evaluate("import torch.utils.cpp_extension")  # pip would have written the bytecode.
    cold = seconds(
        first.own, "install", "causal-conv1d", **store, OPKILN_SIGNING_KEY=team / "ci.key"
    )
    time.sleep(2)  # For the last upload.
    warm = seconds(second.own, "install", "causal-conv1d", **store, OPKILN_NO_COMPILE="1")
    report("the install in another venv, from the team store", warm, "the first", cold, 20)


def main():
    with tempfile.TemporaryDirectory() as folder:
        users = [Installer(Path(folder, name)) for name in ("first", "second")]
        Path(folder, "store").mkdir()
        compare_targets(users[0])
        compare_installs(*users, Path(folder))
        for user in users:
            user.stop()


main()
