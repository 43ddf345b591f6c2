"""Libraries that build at first use, under `opkiln run` with no toolkit but opkiln's."""

import sys
import tarfile
import textwrap
from importlib import metadata

import pytest
from support.frameworks import deepspeed_environment
from support.installs import sdist, shared_data
from support.user import User

CUDA = ".".join(metadata.version("cuda-toolkit").split(".")[:2])  # torch's


@pytest.fixture
def job(tmp_path):
    user = User(tmp_path, shared_data())
    user.env.update(TORCH_EXTENSIONS_DIR=str(tmp_path / "built"), TORCH_CUDA_ARCH_LIST="8.6")
    yield user
    user.stop()


def under_run(job, code, **options):
    command = "run", "--", sys.executable, "-c", textwrap.dedent(code)
    return job.opkiln(*command, **options).stdout.splitlines()[-1]


def function_of(package, version, path, name):
    """The text of one of a released package's functions."""
    with tarfile.open(sdist(package, version)) as archive:
        member = next(each for each in archive if each.name.endswith(path))
        text = archive.extractfile(member).read().decode()
    return text[text.index(f"def {name}(") :].partition("\n\n\n")[0] + "\n"


def test_their_own_toolkit_checks_pass(job):
    nerfacc = function_of("nerfacc", "0.5.3", "cuda/_backend.py", "cuda_toolkit_available")
    code = f"""from subprocess import DEVNULL, call, check_output\n{nerfacc}
from deepspeed.ops.op_builder.builder import assert_no_cuda_mismatch, installed_cuda_version
from torch.utils.cpp_extension import CUDA_HOME
# Megatron reads the word after "release".
banner = check_output([CUDA_HOME + "/bin/nvcc", "-V"], text=True).split()
print(cuda_toolkit_available(), assert_no_cuda_mismatch(), banner[banner.index("release") + 1])
"""
    variables = {**deepspeed_environment(job.folder), "PATH": "/usr/bin:/bin", "hidden": True}
    bare = job.run(sys.executable, "-c", code, status=1, **variables)
    assert "NoneType" in bare.stderr
    assert under_run(job, code, **variables) == f"True True {CUDA},"


def test_gsplats_call_of_jit_compile_is_cached(job):
    load = function_of("gsplat", "1.5.3", "cuda/_backend.py", "load_extension")
    job.write(
        "tiny.cpp",
        """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "built"};
        PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&definition); }
        """,
    )
    code = f"""import os\nfrom torch.utils.cpp_extension import _jit_compile\n{load}
USE_PRECOMPILED_HEADERS = False
print(load_extension("tiny", ["tiny.cpp"], ["-O3"], build_directory=os.environ["BUILD"]).__doc__)
"""
    assert under_run(job, code, BUILD=job.folder / "one") == "built"
    compiles = job.stats()["compiles"]
    assert under_run(job, code, BUILD=job.folder / "two") == "built"
    assert job.stats()["compiles"] == compiles == 2
    assert not (job.folder / "two/build.ninja").exists()
    # Such a job compiled for itself before, and must go on running.
    path = f"{sys.prefix}/bin:/usr/bin:/bin"
    forbidden = {"OPKILN_NO_COMPILE": "1", "BUILD": job.folder / "three", "PATH": path}
    assert under_run(job, code.replace("-O3", "-O1"), **forbidden) == "built"
