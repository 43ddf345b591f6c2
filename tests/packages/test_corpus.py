"""Sdists from PyPI, unchanged, on a machine with no GPU, no driver and no toolkit of its own."""

import json
import subprocess
import tarfile

import pytest
from opkiln._packages.library import Library
from support.corpus import CORPUS, PROLOGUE, WITH_OLD_TORCH
from support.installs import UV, Installer, sdist
from support.plain_builds import record_build

pytestmark = [pytest.mark.slow, pytest.mark.timeout(4 * 3600)]

# The build's tools come from the real index, as a user's would.
ONLINE = {"PIP_NO_INDEX": None, "PIP_FIND_LINKS": None}


def switches_of(name):
    return dict(each.split("=", 1) for each in CORPUS[name].switches)


def opkiln(user, *arguments, **variables):
    command = [user.interpreter, "-m", "opkiln", *arguments]
    return user.run(*command, hidden=True, OPKILN_LAZY_JOBS="0", **ONLINE, **variables).stderr


def build(user, name, *advised):
    package = CORPUS[name]
    if package.needs:
        command = [UV, "pip", "install", "--python", user.interpreter, *package.needs]
        subprocess.run(command, check=True)
    wanted = ["--no-deps", "--no-binary", name, f"{name}=={package.version}", *advised]
    options = ["--arch", "8.0", *["--lazy"] * bool(package.lazy_sample)]
    said = opkiln(user, "install", *wanted, *options, **switches_of(name))
    if package.lazy_sample:
        entry = f'[[package]]\nname = "{name}"\nfiles = {json.dumps(package.lazy_sample)}'
        said += opkiln(
            user, "prewarm", "--file", user.write("sample.toml", f"version = 1\n{entry}")
        )
    print(said)


def check(user, name):
    package = CORPUS[name]
    code = f"import importlib.metadata as m; print(*m.files({name!r}), sep='\\n')"
    listed = user.run(user.interpreter, "-c", code).stdout.splitlines()
    libraries = [user.site / file for file in listed if file.endswith(".so")]
    assert libraries
    if package.has_device_code and not package.lazy_sample:
        assert any("sm_80" in Library(str(file)).targets() for file in libraries)
    # An install tries each library, but cannot try one that needs a driver.
    toolkit = user.own("toolkit", "path", hidden=True).stdout.strip()
    driver = f"import ctypes; ctypes.CDLL('{toolkit}/lib64/stubs/libcuda.so')"
    needing_driver = [it for it in libraries if "libcuda.so.1" in Library(str(it)).needed]
    for file in needing_driver:
        user.evaluate(f"{driver}; ctypes.CDLL({str(file)!r})", hidden=True)
    if package.check:
        code = f"{PROLOGUE}\ndef load_stub_of_driver(): {driver}\n{package.check}"
        user.evaluate(code, hidden=True)


def plain_pips_first_file(user, name):
    """It gets a matching toolkit, its usual tools, and no isolation."""
    with tarfile.open(sdist(name, CORPUS[name].version)) as archive:
        archive.extractall(user.folder / "plain" / name)
    (project,) = (user.folder / "plain" / name).iterdir()
    toolkit = user.own("toolkit", "path").stdout.strip()
    compiles = record_build(user, project, toolkit, "80", status=None, **switches_of(name))
    wanted = [it for it in compiles if it.is_cuda or not CORPUS[name].has_device_code]
    if not wanted:
        return "does not reach it"
    done = min(wanted).run(user, user.folder / "first.o", status=None, hidden=True)
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    return f"fails: {errors[:1]}" if done.returncode else "compiles it"


@pytest.fixture(scope="module")
def old_user(tmp_path_factory):
    """That release is for CUDA 12.1."""
    user = Installer(tmp_path_factory.mktemp("old"), torch="2.4.1")
    yield user
    user.stop()


@pytest.mark.parametrize("name", CORPUS)
def test_it_builds_and_runs(user, name, tmp_path, request):
    print("plain pip, at its first CUDA file:", plain_pips_first_file(user, name))
    advised = list(filter(None, [CORPUS[name].advised_torch]))
    if advised:
        user = Installer(tmp_path)  # Its torch will be replaced.
        request.addfinalizer(user.stop)
        with pytest.raises(AssertionError, match=f'Add "{advised[0]}" to the command'):
            build(user, name)
    build(user, name, *advised)
    check(user, name)


@pytest.mark.parametrize("name", WITH_OLD_TORCH)
def test_it_builds_and_runs_with_an_old_torch(old_user, name):
    build(old_user, name)
    check(old_user, name)
