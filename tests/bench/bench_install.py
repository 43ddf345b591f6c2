"""Installs with real pip, uv and packages. Builds take minutes each, so they are timed once."""

import os
import re
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

from harness import duration, interleave, report
from support.installs import UV, Installer, sdist

PACKAGE = sdist("causal-conv1d", "1.7.0")
# What its setup.py gives nvcc 13.
TARGETS = [75, 80, 87, 90, 100, 120, 103, 110, 121]
FLAGS = "-O3 -std=c++20 --expt-relaxed-constexpr --expt-extended-lambda --use_fast_math -lineinfo"
# No real package of this size builds here in less than hours. Its 900 MB compress to 250.
LARGE_SETUP = """
import random, subprocess, sys
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
if "bdist_wheel" in sys.argv:
    chance = random.Random(0)
    with open("code", "wb") as file:
        file.writelines(chance.randbytes(1080) + bytes(2920) for _ in range(225_000))
    subprocess.run(["ld", "-r", "-b", "binary", "-z", "noexecstack", "code", "-o", "code.o"])
large = CppExtension("large", ["a.cpp"], extra_link_args=["code.o", "-Wl,--no-as-needed,-lc10"])
setup(name="large", version="1", ext_modules=[large], cmdclass={"build_ext": BuildExtension})
"""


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


def offer_large(users):
    first = users[0]
    first.write("large-1/setup.py", LARGE_SETUP)
    first.write("large-1/a.cpp", "")
    first.write("large-1/PKG-INFO", "Metadata-Version: 2.1\nName: large\nVersion: 1\n")
    archive = shutil.make_archive(first.folder / "large-1", "gztar", first.folder, "large-1")
    for user in users:
        user.offer(Path(archive))


def compare_with_wheel_file(builder, teammate, name, reader, publisher):
    """The teammate has no compiler, one of the two GPUs, and an empty local cache each time."""
    command = ["wheel", name, "--arch", "8.0;9.0", "-w", name]
    cold = seconds(builder.own, *command, **publisher)
    (wheel,) = (builder.folder / name).iterdir()
    pip = [teammate.interpreter, "-m", "pip"]

    def afresh(action, *arguments, **options):
        teammate.run(*pip, "uninstall", "-y", name)
        teammate.stop()
        shutil.rmtree(teammate.store, ignore_errors=True)
        return seconds(action, *arguments, **options)

    bare = {"PATH": "/nonexistent", "XDG_DATA_HOME": teammate.folder / "no-toolkit", **reader}
    install = [teammate.interpreter, "-m", "opkiln", "install", name, "--arch", "9.0"]
    times = interleave(
        {
            "ours": lambda: afresh(teammate.run, *install, **bare),
            "pip": lambda: afresh(teammate.run, *pip, "install", wheel),
            "import": lambda: seconds(teammate.evaluate, ""),
        },
        rounds=3,
    )
    title = f"{name} ({wheel.stat().st_size / 1e6:.0f} MB) from the remote cache"
    print(f"{title}: pip on the file {duration(times['pip'])}, import {duration(times['import'])}")
    allowed = 1.5 * times["pip"] + times["import"]
    report(title, times["ours"], "1.5x pip and one import of torch", allowed, 1)
    report(title, times["ours"], "its first build", cold)


def count_setup_runs_under_uv(teammate, reader):
    torch = teammate.evaluate("print(torch.__version__.split('+')[0])")
    needs = ["causal-conv1d==1.7.0", f"torch=={torch}"]
    about = f"name = 'work'\nversion = '1'\ndependencies = {needs}"
    project = teammate.write("work/pyproject.toml", f"[project]\n{about}\n").parent
    options = {
        "cwd": project,
        "UV_CONFIG_FILE": os.devnull,
        "UV_PYTHON": teammate.interpreter,
        **reader,
    }
    options.update(TORCH_CUDA_ARCH_LIST="9.0", OPKILN_VERBOSE="1")
    start = [teammate.interpreter, "-m", "opkiln", "run", "--", UV]
    teammate.run(*start, "lock", **options)
    teammate.run(UV, "cache", "clean", "causal-conv1d")
    said = teammate.run(*start, "sync", "--locked", **options).stderr
    runs = len(re.findall("torch.__version__  =", said))  # Its setup.py prints that.
    assert "causal-conv1d 1.7.0 is from the" in said, said
    print(f"under uv sync --locked, setup.py ran {runs} times (target 0)")


def compare_with_nothing_to_build(user):
    pip, ours = ([user.interpreter, "-m", name] for name in ("pip", "opkiln"))

    def afresh(*start):
        user.run(*pip, "uninstall", "-y", "psutil", "scikit-build-core", "pathspec")
        return seconds(user.run, *start, "install", "psutil", "scikit-build-core")

    for count in (0, 50_000):
        for number in range(count):
            user.write(f"{user.site}/filler/{number % 500}/{number}.py", "")
        times = interleave({"ours": lambda: afresh(*ours), "pip": lambda: afresh(*pip)}, rounds=7)
        title = f"three wheels, with {count} more files in the venv"
        report(title, times["ours"], "pip", times["pip"], 1 / 1.3)


def main():
    with tempfile.TemporaryDirectory() as folder:
        users = builder, teammate = [Installer(Path(folder, name)) for name in ("first", "second")]
        Path(folder, "remote").mkdir()
        builder.opkiln("keygen", f"{folder}/ci")
        reader = {"OPKILN_REMOTE": f"file://{folder}/remote"}
        reader["OPKILN_TRUSTED_KEYS"] = f"{folder}/ci.pub"
        publisher = {**reader, "OPKILN_SIGNING_KEY": f"{folder}/ci.key"}
        offer_large(users)
        for user in users:
            user.offer(PACKAGE)
            user.evaluate("import torch.utils.cpp_extension")  # pip would have written bytecode.
        for name in ("causal-conv1d", "large"):
            compare_with_wheel_file(builder, teammate, name, reader, publisher)
        count_setup_runs_under_uv(teammate, reader)
        compare_with_nothing_to_build(teammate)
        compare_targets(builder)
        for user in users:
            user.stop()


main()
