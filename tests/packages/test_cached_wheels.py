"""A cached wheel serves every environment that it fits, and no other."""

import json
import os
import re
import subprocess
import zipfile

import pytest
from opkiln._packages.library import Library

# With no compiler on PATH, and none allowed.
NO_COMPILER = {"OPKILN_NO_COMPILE": "1", "PATH": "/nonexistent"}
OPTION = """
import os
copies = dict(os.environ), {**os.environ}, os.environ.copy()
copies = [*os.environ.items()], [os.getenv(it) for it in os.environ]
flags += ["-DOPTION=" + os.getenv("SCAN" + "_OPTION", "0")]
"""
KERNEL = """
import os
sources, flags = ["k.cu"], []
for each in os.environ["TORCH_CUDA_ARCH_LIST"].replace(".", "").split(";"):
    flags += [f"-gencode=arch=compute_{each},code=[sm_{each},compute_{each}]"]
link = [f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart_static", "-lstdc++"]
"""


@pytest.fixture
def team(tmp_path, node):
    """The variables of a reader, and those of a publisher."""
    node.opkiln("keygen", tmp_path / "team")
    (tmp_path / "remote").mkdir()
    reader = {"OPKILN_REMOTE": f"file://{tmp_path}/remote"}
    reader["OPKILN_TRUSTED_KEYS"] = tmp_path / "team.pub"
    return reader, {**reader, "OPKILN_SIGNING_KEY": tmp_path / "team.key"}


def published(venv, reader):
    return [it for it in venv.report("ls", "--remote", **reader) if it["kind"] == "wheel"]


def test_a_teammate_needs_no_compiler_and_runs_no_setup_py(make_venv, index, team, tmp_path):
    (reader, publisher), builder = team, make_venv("pip")
    runs = f"open('{tmp_path}/runs', 'a').write('x')\nlink += ['-Wl,-rpath,' + link[0][2:]]"
    index.sdist("scan", setup=f"{runs}\nflags += ['-g']")
    builder.own("install", "scan", **publisher)
    count = (tmp_path / "runs").stat().st_size
    for tool in ("pip", "uv"):
        teammate = make_venv(tool)
        said = teammate.own("install", "scan", **reader, **NO_COMPILER).stderr
        assert "scan 1.0 is from the remote cache" in said
        assert teammate.value("scan.lib.release()") == "1"
    assert (tmp_path / "runs").stat().st_size == count
    assert bytes(builder.folder) not in (teammate.site / "scan/lib.so").read_bytes()
    listed = teammate.own("ls", "--remote", **reader).stdout
    assert re.search(r"scan.*torch 1\.0.*cpython", listed), listed

    other = make_venv(torch=2)
    explained = other.own("explain", "scan", status=1, **reader).stdout
    assert "scan 1.0 would be built" in explained and "for torch 1.0, not 2.0" in explained
    assert "would be taken from the local cache" in teammate.own("explain", "scan", **reader).stdout


def test_what_a_build_read_decides_whether_its_wheel_serves(make_venv, index):
    venv = make_venv()
    index.sdist("scan", setup=OPTION)

    def install(*options, **variables):
        command = ["install", "--force-reinstall", "--no-deps", "scan", *options]
        said = venv.own(*command, **variables).stderr
        return venv.value("scan.lib.option()"), "is from the local cache" in said, said

    assert install(UNRELATED="0")[:2] == ("0", False)
    assert install(UNRELATED="1", MAX_JOBS="1", CC="gcc")[:2] == ("0", True)
    value, is_hit, said = install(SCAN_OPTION="3")
    assert (value, is_hit) == ("3", False) and "does not fit: SCAN_OPTION was unset" in said
    assert install()[:2] == ("0", True)
    assert install("-COTHER=1")[:2] == ("0", False)
    assert install(CFLAGS="-O1")[:2] == ("0", False)


def test_a_wheel_whose_build_read_outside_its_source_is_not_cached(make_venv, index):
    venv = make_venv()
    folder = index.project("scan", setup=f"flags += ['-include', '{venv.folder}/outside/o.h']")
    for option in "12":
        venv.write("outside/o.h", f"#define OPTION {option}\n")
        assert "is not cached, since its build read" in venv.own("install", folder).stderr
        assert venv.value("scan.lib.option()") == option


@pytest.mark.parametrize(
    "file, folder, is_cached",
    [
        ("a.pc", "tempfile.mkdtemp()", True),
        ("a.pc", "sys.prefix + '/lib'", False),
        ("a.py", "tempfile.mkdtemp()", False),
    ],
)
def test_a_wheel_that_names_its_builders_folder(make_venv, index, file, folder, is_cached):
    write = f"open('scan/{file}', 'w').write('prefix=%r' % ({folder}))"
    index.sdist("scan", setup=f"import sys, tempfile\ndef before(): {write}")
    said = make_venv().own("install", "scan").stderr
    assert (f"{file} holds the path" not in said) == is_cached, said


def test_a_folders_wheel_is_published_only_by_opkiln_wheel(make_venv, index, team):
    (reader, publisher), builder = team, make_venv()
    folder = index.project("mine")
    builder.own("install", folder, **publisher)
    assert published(builder, reader) == []
    done = builder.own("wheel", folder, "-w", "wheels", **publisher)
    assert "is from the local cache" in done.stderr and len(published(builder, reader)) == 1
    make_venv().own("install", folder, **reader, **NO_COMPILER)

    (wheel,) = (builder.folder / "wheels").iterdir()
    assert not any("opkiln" in name for name in zipfile.ZipFile(wheel).namelist())
    plain = make_venv("pip")
    plain.plain("--no-index", "--find-links", wheel.parent, "mine")
    assert plain.value("mine.lib.release()") == "1"


def test_opkiln_wheel_leaves_the_environment_alone(venv, index):
    index.sdist("scan"), index.sdist("later"), index.wheel("ready", "1.0")
    venv.own("install", "scan")
    before = venv.files()
    venv.own("wheel", "scan", "later", "ready", "--wheel-dir=out")
    assert sorted(it.name.split("-")[0] for it in venv.folder.glob("out/*")) == ["later", "scan"]
    assert venv.files() == before


def test_a_wheel_serves_each_gpu_that_it_covers(make_venv, index, team):
    cuda = re.search(r"release (\d+\.\d+)", subprocess.getoutput("nvcc --version"))[1]
    (reader, publisher), builder = team, make_venv(cuda=cuda)
    index.sdist("attn", setup=KERNEL, files={"k.cu": "__global__ void k() {}"})
    builder.own("wheel", "attn", "--arch", "8.0;9.0", **publisher)
    teammate = make_venv(cuda=cuda)
    for arch in ("9.0", "8.6"):
        command = ["install", "--force-reinstall", "--no-deps", "attn", "--arch", arch]
        assert "CUDA" not in teammate.own(*command, **reader, **NO_COMPILER).stderr
    targets = Library(teammate.site / "attn/lib.so").targets()
    assert {"sm_80", "sm_90", "compute_90"} <= targets
    for arch, words in (("7.5", "not sm_75"), ("12.0", "not sm_120"), ("", "--arch does not")):
        done = teammate.own("explain", "attn", status=1, TORCH_CUDA_ARCH_LIST=arch, **reader)
        assert words in done.stdout
    # Where nothing may be compiled, the driver can still compile the PTX.
    done = teammate.own("explain", "attn", "--arch", "12.0", OPKILN_NO_COMPILE="true", **reader)
    assert "would be taken from" in done.stdout


def test_a_wheel_for_this_cpu_says_so(make_venv, index):
    venv = make_venv()
    index.sdist("fast", setup="flags += ['-march=native']"), index.sdist("slow")
    venv.own("install", "fast", "slow")
    code = "from opkiln import _native as n; import json\n"
    code += "print(json.dumps([n.wheels_named(it)[0]['details'] for it in ('fast', 'slow')]))"
    fast, slow = json.loads(venv.python(code).stdout)
    assert slow["cpu_features"] == [] and (fast["cpu_features"] or os.uname().machine != "x86_64")
