"""The wheel, as an ordinary user gets it on the oldest system that it serves and on Debian."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import roots
from support.pages import follow
from support.toolchains import ROOT
from team.servers import Nginx

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

LICENCE_OF_LIBRARY = {
    "libcom_err": "krb5",
    "libcrypto": "openssl",
    "libcurl": "libcurl",
    "libgssapi_krb5": "krb5",
    "libk5crypto": "krb5",
    "libkeyutils": "keyutils",
    "libkrb5": "krb5",
    "libkrb5support": "krb5",
    "libnghttp2": "libnghttp2",
    "libssh2": "libssh2",
    "libssl": "openssl",
    "libzstd": "zstd",
}
ANSWER = 'extern "C" int answer() { return 42; }'
CALL_ANSWER = "import opkiln; assert opkiln.load_op('answer.cpp').answer() == 42"


@pytest.fixture(scope="module")
def wheel():
    subprocess.run([ROOT / "packaging/wheel.sh"], check=True)
    (path,) = ROOT.glob("dist/opkiln-*.whl")
    return path


@pytest.fixture(scope="module", params=["oldest", "debian"])
def system(request, wheel, tmp_path_factory):
    """With the wheel, its extras and NumPy in /wheels."""
    folder = tmp_path_factory.mktemp(request.param)
    is_oldest = request.param == "oldest"
    # NumPy and NVRTC need the C++ runtime.
    root = roots.oldest(folder) if is_oldest else roots.debian(folder, "python3-venv", "libstdc++6")
    ask = "import os, sys; print('%d.%d' % sys.version_info[:2], os.confstr('CS_GNU_LIBC_VERSION'))"
    python, _, glibc = root.new_user("asker").run(root.python, "-c", ask).stdout.split()
    assert not is_oldest or (python, glibc) == ("3.8", "2.28")
    options = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "2014")]
    options += [f"--python-version={python}", "--only-binary=:all:", "-d", root.outside("/wheels")]
    wanted = [f"{wheel}[cu11,cu12,cu13]", "numpy"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *options, *wanted], check=True)
    yield root
    shutil.rmtree(folder)


def user_with(system, name, *packages):
    user = system.new_user(name)
    user.run(system.python, "-m", "venv", "env")
    user.run("env/bin/pip", "install", "--no-index", "--no-compile", "-f", "/wheels", *packages)
    return user


def test_no_library_looks_for_settings_or_plugins_where_it_was_built(wheel):
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if name.startswith("opkiln.libs/lib")]
        assert libraries
        assert not [name for name in libraries if b"opkiln-wheel/" in archive.read(name)]


def test_it_is_small_and_has_the_licence_of_each_library(wheel):
    assert wheel.name.endswith("-cp38-abi3-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 60 * 2**20
    with zipfile.ZipFile(wheel) as archive:
        files = [Path(entry.filename) for entry in archive.infolist() if entry.file_size]
    licences = {re.split(r"-\d", file.stem)[0] for file in files if "licenses" in file.parts}
    libraries = {file.name.split("-")[0] for file in files if "opkiln.libs" in file.parts}
    assert libraries == {*LICENCE_OF_LIBRARY, "libsqlite3"}  # That is in the public domain.
    assert licences >= {"LICENSE", "NOTICE", "llvmdev", *LICENCE_OF_LIBRARY.values()}


def test_the_manuals_way_to_install(node, marked_samples, main_job):
    node.run(sys.executable, "-m", "venv", "env")
    programs = node.folder / "env/bin"
    follow(node, marked_samples, cwd=ROOT, PATH=f"{programs}:{node.env['PATH']}")
    node.run(programs / "pip", "install", "-q", "numpy")
    assert node.run(programs / "python", "-c", main_job).stdout.startswith(str(node.folder))
    node.run(programs / "opkiln", "daemon", "stop")


def test_the_gpu_tests_fit_their_limit_and_do_not_pass_without_a_gpu(wheel, node):
    command = [sys.executable, ROOT / "tests/gpu/run", "--kit", node.folder / "kit.tar.xz"]
    node.run(*command, "--pack", "{}.{}".format(*sys.version_info), "--wheel", wheel)
    assert "need a GPU" in node.run(*command, status=1, CUDA_VISIBLE_DEVICES="").stderr


@roots.needs_root
def test_cpu_ops_need_nothing_else(system, main_job):
    user = user_with(system, "cpu", "opkiln", "numpy")
    assert user.run("env/bin/python", "-c", main_job).stdout.startswith("/home/cpu/env/")
    user.write("answer.cpp", ANSWER)
    user.run("env/bin/python", "-c", CALL_ANSWER)
    assert json.loads(user.run("env/bin/opkiln", "doctor", "--json").stdout)["problems"] == []


@roots.needs_root
@pytest.mark.parametrize("major", [11, 12, 13])
def test_an_extra_is_enough_to_build_kernels(system, major):
    user = user_with(system, f"cu{major}", f"opkiln[cu{major}]")
    user.write("k.cu", "#include <stdint.h>\n__global__ void k(int32_t* x) { *x = 1; }")
    built = user.run("env/bin/opkiln", "prewarm", "k.cu", "--arch", "8.0", "--json")
    (kernel,) = [entry for entry in json.loads(built.stdout) if "sm_80" in entry["name"]]
    assert kernel["state"] == "built"
    assert f"NVRTC {major}." in kernel["detail"]


@roots.needs_root
def test_https_trusts_what_the_system_trusts(system, request, tmp_path):
    server = Nginx(tmp_path)
    request.addfinalizer(server.stop)
    user = user_with(system, "team", "opkiln")
    user.write("answer.cpp", ANSWER)
    user.run("env/bin/opkiln", "keygen", "team")
    team = {**server.settings("ops"), "OPKILN_REMOTE_CA": None, "OPKILN_SIGNING_KEY": "team.key"}
    publish = ["env/bin/opkiln", "prewarm", "answer.cpp"]
    assert "OPKILN_REMOTE_CA" in user.run(*publish, status=1, **team).stderr

    system.outside(system.ca_file).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(server.ca, system.outside(system.ca_file))
    user.run(*publish, **team)
    only_fetching = {"OPKILN_CACHE_DIR": "/home/team/other", "OPKILN_NO_COMPILE": 1}
    user.run("env/bin/python", "-c", CALL_ANSWER, **team, **only_fetching)


def test_the_demo_runs_without_root_on_ubuntu(wheel, node):
    """This machine plays one: it has another name, no packages, no LLVM and no sudo."""
    node.run("git", "clone", "-q", ROOT, "clone")
    sandbox = ["bwrap", "--unshare-user", "--uid", "1000", "--dev-bind", "/", "/"]
    sandbox += [
        "--ro-bind",
        node.write("os-release", "ID=ubuntu"),
        Path("/etc/os-release").resolve(),
    ]
    sandbox += ["--tmpfs", "/var/lib/dpkg", "--tmpfs", "/usr/lib/llvm-19"]
    assert "warm (new process)" in node.run(*sandbox, "clone/run", "demo").stdout
