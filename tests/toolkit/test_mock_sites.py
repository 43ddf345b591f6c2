"""CUDA 11 and every kind of failure, against servers on loopback. The archives are made up here,
in the layout of NVIDIA's."""

import hashlib
import http.server
import io
import json
import platform
import shutil
import sys
import tarfile
import threading
from pathlib import Path

import pytest
from support.node import wait_until

SYSTEM = "linux-sbsa" if platform.machine() == "aarch64" else "linux-x86_64"
NVCC = """#!/bin/sh
case $1 in
  --version) echo 'Cuda compilation tools, release 11.8, V11.8.89' ;;
  --list-gpu-arch) echo compute_80 ;;
  -ccbin) "$2" --version ;;
esac
"""
PARTS = {
    "cuda_nvcc": {"bin/nvcc": NVCC, "include/crt/host_config.h": "#if __GNUC__ > 11\n"},
    "cuda_cudart": {
        "include/cuda_runtime_api.h": "#define CUDART_VERSION 11080\n",
        "lib/libcudart.so.11.0": "runtime",
        "lib/libcudart.so": Path("libcudart.so.11.0"),
    },
    "cuda_cccl": {"include/cub/version.cuh": ""},
    "cuda_profiler_api": {"include/cuda_profiler_api.h": ""},
    "cuda_nvrtc": {"include/nvrtc.h": ""},
    "cuda_nvtx": {"include/nvtx3/nvToolsExt.h": ""},
    "libcublas": {"include/cublas_v2.h": "downloaded", "lib/libcublas.so.11": "downloaded"},
    "libcusparse": {"include/cusparse.h": ""},
    "libcusolver": {"include/cusolverDn.h": ""},
    "libcurand": {"include/curand_kernel.h": ""},
}


def archive_of(part, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=0) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{part}-archive/{name}")
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), ""
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content.encode()))
    return packed.getvalue()


class Site(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.stalls_at, self.released = [], None, threading.Event()
        self.publish(PARTS)

    def publish(self, parts):
        self.files = {f"{part}.tar.xz": archive_of(part, files) for part, files in parts.items()}
        listing = {}
        for part in parts:
            digest = hashlib.sha256(self.files[f"{part}.tar.xz"]).hexdigest()
            listing[part] = {SYSTEM: {"relative_path": f"{part}/{part}.tar.xz", "sha256": digest}}
        self.files["redistrib_11.8.0.json"] = json.dumps(listing).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rstrip("/").rpartition("/")[2]
        self.server.asked.append(name)
        if name == self.server.stalls_at:
            self.server.released.wait(60)
        elif name in self.server.files:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[name])
        else:
            self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(user):
    user.env.update(http_proxy=None, HTTP_PROXY=None, no_proxy=None, NO_PROXY=None)
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.released.set()
        site.shutdown()


def install(url, *words):
    """`opkiln toolkit install`, with the mock in place of NVIDIA's site."""
    code = f"import runpy, opkiln._toolkit.archives as a; a.SITE = {url!r}; "
    code += "runpy.run_module('opkiln', run_name='__main__')"
    return [sys.executable, "-c", code, "toolkit", "install", *(f"--cuda={it}" for it in words)]


def test_torchs_version_is_installed_with_the_libraries_that_it_lacks(user, site):
    packages = user.pretend_torch("11.8")
    user.write("site/nvidia/cublas/include/cublas_v2.h", "torch's")
    user.write("site/nvidia/cublas/lib/libcublas.so.11", "torch's")
    home = user.toolkits / "cuda-11.8"
    assert user.run(*install(site.url)).stdout == f"export CUDA_HOME={home}\n"
    assert user.opkiln("toolkit", "path").stdout == f"{home}\n"
    assert (home / "lib64/libcudart.so").read_text() == "runtime"
    assert (home / "lib64/libcublas.so").read_text() == "torch's"
    assert (home / "include/nvtx3/nvToolsExt.h").exists()
    assert "libcublas.tar.xz" not in site.asked

    site.asked.clear()
    user.run(*install(site.url))
    assert site.asked == []

    # Another environment takes the place of the first.
    user.env["PYTHONPATH"] = str(packages.rename(user.folder / "other"))
    user.run(*install(site.url))
    assert (home / "lib64/libcublas.so").read_text() == "torch's"
    assert site.asked == []


def test_a_toolkit_for_a_temporary_torch_outlives_it_and_is_what_builds_get(user, site):
    user.write("new/torch/version.py", "__version__ = '2.1.0'\ncuda = '11.8'\n")
    user.write("new/nvidia/cublas/include/cublas_v2.h", "torch's")
    user.write("new/nvidia/cublas/lib/libcublas.so.11", "torch's")
    user.write("new/.opkiln-temporary", "")
    code = f"""
        import json
        from opkiln._system.torch_build import find_torch
        from opkiln._toolkit import archives, commands
        archives.SITE, torch = {site.url!r}, find_torch(["new"])
        assert commands.find_for(torch) is None
        print(json.dumps(commands.ensure_for(torch)))
        assert commands.find_for(torch).cuda == "11.8"
    """
    variables = json.loads(user.python(code).stdout)
    shutil.rmtree(user.folder / "new")
    home = user.toolkits / "cuda-11.8"
    assert (home / "lib64/libcublas.so").read_text() == "torch's"
    given = user.opkiln("run", "--", "sh", "-c", "realpath $CUDA_HOME/include", **variables)
    assert given.stdout == f"{home.resolve()}/include\n"


def test_builds_get_the_toolkit_that_is_named_and_not_a_nearer_incomplete_one(user, site):
    user.pretend_torch("11.8")
    user.run(*install(site.url))
    home = user.toolkits / "cuda-11.8"
    bare = shutil.copytree(home, user.folder / "conda", ignore=shutil.ignore_patterns("cublas*"))
    assert user.opkiln("toolkit", "path", CONDA_PREFIX=bare).stdout == f"{home}\n"
    given = user.opkiln("run", "--", "sh", "-c", "realpath $CUDA_HOME/include", CONDA_PREFIX=bare)
    assert given.stdout == f"{home.resolve()}/include\n"


def test_a_killed_install_is_never_found_and_the_next_one_finishes(user, site):
    site.stalls_at = "cuda_cccl.tar.xz"
    first = user.start(*install(site.url, "11.8"))
    wait_until(lambda: site.stalls_at in site.asked)
    first.kill()
    first.communicate()
    assert (user.toolkits / "packages/cuda-11.8/bin/nvcc").exists()
    assert "11.8" not in [each["cuda"] for each in user.report("toolkit", "ls")["toolkits"]]
    site.stalls_at = None
    user.run(*install(site.url, "11.8"))
    assert (user.toolkits / "cuda-11.8/include/cub/version.cuh").exists()


def test_an_installer_that_outlives_the_command_is_waited_for(user):
    uv = user.script("uv", "touch started; until [ -e released ]; do sleep 0.05; done; exit 1")
    command = [user.python_without_pip(), "-m", "opkiln", "toolkit", "install", "--cuda", "13.9"]
    first = user.start(*command, UV=uv)
    try:
        wait_until((user.folder / "started").exists)
        first.kill()
        second = user.start(*command, UV=uv)
        assert "waiting for another process" in second.stderr.readline()
    finally:
        user.write("released", "")
    first.communicate()
    assert "this failed" in second.communicate()[1]


def test_a_damaged_toolkit_is_installed_again(user, site):
    user.run(*install(site.url, "11.8"))
    (user.toolkits / "cuda-11.8/lib/libcudart.so.11.0").unlink()
    user.run(*install(site.url, "11.8"))
    assert (user.toolkits / "cuda-11.8/lib64/libcudart.so").read_text() == "runtime"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cuda_cudart.tar.xz", archive_of("cuda_cudart", {"other": ""}), "has the SHA-256"),
        ("cuda_cudart.tar.xz", None, "404"),
        ("redistrib_11.8.0.json", b"<html>Please log in", "whether a proxy answers"),
    ],
    ids=["checksum", "missing", "login page"],
)
def test_a_bad_download_leaves_nothing(user, site, name, content, message):
    site.files[name] = content
    site.files = {name: content for name, content in site.files.items() if content}
    assert message in user.run(*install(site.url, "11.8"), status=1).stderr
    assert [path.name for path in user.toolkits.rglob("*") if not path.is_dir()] == ["lock"]


def test_an_archive_stays_inside_the_toolkit(user, site):
    site.publish({**PARTS, "cuda_cccl": {"../stray": ""}})
    assert "outside the toolkit" in user.run(*install(site.url, "11.8"), status=1).stderr
    assert not list(user.folder.rglob("stray"))


def test_the_proxy_is_used(user, site):
    with Site() as unused:
        user.run(*install(unused.url, "11.8"), http_proxy=site.url)
    assert "cuda_nvcc.tar.xz" in site.asked


def test_pips_index_is_used(user, site):
    index = {"PIP_INDEX_URL": site.url, "PIP_EXTRA_INDEX_URL": site.url, "PIP_FIND_LINKS": None}
    error = user.opkiln("toolkit", "install", "--cuda", "13.9", status=1, **index).stderr
    assert "cuda-toolkit" in site.asked
    assert "Check that your package index" in error


def test_a_compiler_is_fetched_only_where_none_is_accepted_or_named(user, site):
    conda = user.script(
        "tools/conda",
        f"""echo "$@" >asked; /bin/mkdir -p "$7/bin"
        /bin/ln -s {shutil.which("g++")} "$7/bin/{platform.machine()}-conda-linux-gnu-g++" """,
    )
    command, options = install(site.url, "11.8"), {"PATH": conda.parent}
    assert "no-such" in user.run(*command, status=1, NVCC_CCBIN="no-such", **options).stderr
    assert "opkiln toolkit install --cuda 11.8" in user.opkiln("toolkit", "ls", **options).stdout
    assert not (user.folder / "asked").exists()

    gxx = user.toolkits / "gxx-11/bin/g++"
    assert user.run(*command, **options).stdout.endswith(f" CXX={gxx}\n")
    assert "conda-forge" in (user.folder / "asked").read_text()
    toolchains = user.report("doctor", **options)["cuda"]["toolchains"]
    (nvcc,) = [each for each in toolchains if each["origin"] == "opkiln toolkit"]
    assert (nvcc["name"], nvcc["host_compiler"]) == ("nvcc 11.8", str(gxx))


@pytest.mark.parametrize(
    ("cuda", "words", "status", "message"),
    [
        (None, [], 1, "torch 2.1.0 is built without CUDA, so name a version"),
        ("11.3", [], 1, "use --cuda 11.4"),
        (None, ["--cuda", "12"], 2, "such as 12.8"),
        (None, ["--cuda", "../1.2"], 1, "is not a CUDA version"),
    ],
)
def test_what_cannot_be_installed_is_refused_with_a_remedy(user, cuda, words, status, message):
    user.pretend_torch(cuda)
    assert message in user.opkiln("toolkit", "install", *words, status=status).stderr
    assert not user.toolkits.exists()


def test_a_folder_that_cannot_be_made_is_named(user):
    file = user.write("file", "")
    error = user.opkiln("toolkit", "install", "--cuda", "13.9", status=1, XDG_DATA_HOME=file).stderr
    assert str(file) in error and "Set XDG_DATA_HOME" in error


def test_a_missing_nvcc_names_the_command(user):
    user.write("op/op.toml", 'sources = ["k.cu"]\ncompiler = "nvcc"\n')
    user.write("op/k.cu", "__global__ void k() {}")
    result = user.opkiln("prewarm", "./op", "--arch", "10.0", status=1, hidden=True)
    assert "opkiln toolkit install --cuda 12.9" in result.stdout + result.stderr
