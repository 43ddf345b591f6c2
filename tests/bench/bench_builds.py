"""First builds of whole packages for one GPU target, in CPU time, against plain pip's commands.

It takes over an hour of CPU. pip's side is estimated from a sample of each package's files, unless
BENCH_ALL_FILES=1, which takes two hours more. BENCH_PACKAGES names some of the packages.
"""

import contextlib
import ctypes
import os
import resource
import shutil
import statistics
import sys
import tarfile
import tempfile
import zipfile

from harness import report
from support.installs import Installer, sdist
from support.kernel_code import kernel_code
from support.plain_builds import record_build, stratified_sample
from support.toolchains import installed

PACKAGES = {
    "mmcv": "2.2.0",
    "gsplat": "1.5.3",
    "torch-scatter": "2.1.2",
    "mamba-ssm": "2.3.2.post1",
}
TARGET = "80"
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds(user, action, *arguments, **options):
    """Of all processes that it starts, the daemon and its compilers included, and its result."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = action(*arguments, **options)
    user.stop()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, result


def time_pip(user, project, **variables):
    """Without its links. Also returns the CUDA objects that it made."""
    toolkit = user.own("toolkit", "path").stdout.strip()
    seconds, compiles = cpu_seconds(user, record_build, user, project, toolkit, TARGET, **variables)
    compiles = [each.as_cpp20() for each in compiles]
    is_whole = os.environ.get("BENCH_ALL_FILES") == "1"
    sample = [(it, 1) for it in compiles] if is_whole else list(stratified_sample(compiles))
    objects = []
    for number, (each, weight) in enumerate(sample):
        made = user.folder / f"{project.name}-{number}.o"
        taken, _ = cpu_seconds(user, each.run, user, made)
        print(f"  {each.source.relative_to(project)}: {taken:.1f} s, for {weight}", flush=True)
        seconds += taken * weight
        objects += [made] * each.is_cuda
    return seconds, f"pip ({len(sample)} of {len(compiles)} files timed)", objects


def time_opkiln(user, requirement, name):
    """Also returns the libraries of its wheel."""
    shutil.rmtree(user.store, ignore_errors=True)
    command = ["wheel", "-v", "--no-deps", requirement, "--arch", f"{TARGET[:-1]}.{TARGET[-1]}"]
    seconds, done = cpu_seconds(user, user.own, *command, "-w", f"{name}-wheel")
    user.write(f"{name}.log", "").write_text(done.stderr)
    (wheel,) = (user.folder / f"{name}-wheel").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        names = [it for it in archive.namelist() if it.endswith(".so")]
        return seconds, [archive.extract(it, wheel.parent) for it in names]


def compare_kernels(objects, libraries):
    plain, ours = kernel_code(*objects), kernel_code(*libraries)
    same = [name for name, codes in plain.items() if codes <= ours.get(name, set())]
    print(f"  {len(same)} of the {len(plain)} kernels in the timed files have identical code")


def offer_old_setuptools(user):
    """mmcv needs it."""
    download = [sys.executable, "-m", "pip", "download", "-q", "setuptools<81", "-d"]
    for wheel in installed("old-setuptools", download).iterdir():
        user.offer(wheel)


def unpacked(user, name):
    with tarfile.open(sdist(name, PACKAGES[name])) as archive:
        archive.extractall(user.folder / "sources" / name)
    (project,) = (user.folder / "sources" / name).iterdir()
    return project


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        user = Installer(folder)
        offer_old_setuptools(user)
        user.evaluate("import torch.utils.cpp_extension")  # pip would have written bytecode.
        for name in os.environ.get("BENCH_PACKAGES", "").split() or PACKAGES:
            user.offer(sdist(name, PACKAGES[name]))
            ours, libraries = time_opkiln(user, name, name)
            theirs, peer, objects = time_pip(user, unpacked(user, name))
            report(f"{name}, whole", ours, peer, theirs, 1)
            compare_kernels(objects, libraries)
            ratios.append(theirs / ours)
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean: {mean:.3g}x (target 3x: {'met' if mean >= 3 else 'MISSED'})")


if __name__ == "__main__":
    main()
