"""CUDA 11 and every kind of failure, against servers on loopback."""

import json
import platform
import shutil

import pytest
from support.archive_site import PARTS, Site, archive_of, install
from support.node import wait_until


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


def test_a_damaged_toolkit_gets_what_it_lacks_and_keeps_the_rest(user, site):
    user.run(*install(site.url, "11.8"))
    home = user.toolkits / "cuda-11.8"
    in_use = (home / "bin/nvcc").stat()
    (home / "lib/libcudart.so.11.0").unlink()
    user.run(*install(site.url, "11.8"))
    assert (home / "lib64/libcudart.so").read_text() == "runtime"
    assert (home / "bin/nvcc").stat().st_ctime_ns == in_use.st_ctime_ns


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
    for name in ("as", "ld"):
        conda.with_name(name).symlink_to(shutil.which(name))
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


def test_an_installers_output_is_shown_only_on_failure_or_if_asked_for(user):
    uv = user.script("uv", "seq -f 'line %g' 100; exit $STATUS")
    command = [user.python_without_pip(), "-m", "opkiln", "toolkit", "install", "--cuda", "13.9"]
    failed = user.run(*command, status=1, UV=uv, STATUS=1).stderr
    assert "  line 100\n" in failed and "line 1\n" not in failed
    assert "line 1\n" in user.run(*command, status=1, UV=uv, STATUS=1, OPKILN_VERBOSE=1).stderr
    assert "line 100" not in user.run(*command, status=1, UV=uv, STATUS=0).stderr


def test_a_missing_nvcc_names_the_command(user):
    user.write("op/op.toml", 'sources = ["k.cu"]\ncompiler = "nvcc"\n')
    user.write("op/k.cu", "__global__ void k() {}")
    result = user.opkiln("prewarm", "./op", "--arch", "10.0", status=1, hidden=True)
    assert "opkiln toolkit install --cuda 12.9" in result.stdout + result.stderr
