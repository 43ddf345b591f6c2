"""NVIDIA's wheels and conda-forge's packages, installed as a user would."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from support import toolchains
from support.node import COMMAND
from support.user import User

CUDA = ".".join(metadata.version("cuda-toolkit").split(".")[:2])  # torch's
UV = Path(sys.executable).with_name("uv")
KERNEL = """
    #include <cub/version.cuh>
    #include <cuda_profiler_api.h>
    __global__ void fill(int* x) { *x = CUB_VERSION; }
    extern "C" int built_with() { return CUDART_VERSION; }
"""


def number(cuda):
    major, minor = map(int, cuda.split("."))
    return 1000 * major + 10 * minor


def check_builds(user, home, cuda, *flags, **options):
    """It builds a library from its own files alone, as torch's builder would call it."""
    user.write("kernel.cu", KERNEL)
    nvcc = [home / "bin/nvcc", *flags, f"-I{home}/include", "-Xcompiler=-fPIC", "-MD", "-c"]
    user.run(*nvcc, "kernel.cu", **options)
    link = ["g++", "-shared", "kernel.o", f"-L{home}/lib64", "-lcudart", "-o", "kernel.so"]
    linked = user.run(*link, f"-Wl,--trace,-rpath,{home}/lib64", **options).stdout.split()
    read = (user.folder / "kernel.d").read_text().split()
    for name in ("cuda_runtime.h", "host_config.h", "cub/version.cuh", "libcudart.so"):
        files = [Path(file).resolve() for file in read + linked if file.endswith(f"/{name}")]
        assert files and all(home.resolve() in file.parents for file in files), name
    assert not [file for file in read + linked if file.startswith("/usr/local")]
    code = "import ctypes; k = ctypes.CDLL('./kernel.so'); print(k.built_with())"
    assert int(user.python(code, **options).stdout) == number(cuda)


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """A user, after eight ranks have asked for torch's toolkit at once, and what each printed."""
    user = User(tmp_path_factory.mktemp("crowd"))
    strict = {"PIP_USER": "1", "PIP_CONSTRAINT": user.write("pins.txt", "cuda-toolkit==12.0.0")}
    ranks = [user.start(COMMAND, "toolkit", "install", hidden=True, **strict) for _ in range(8)]
    outputs = [rank.communicate() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 8, outputs
    yield user, outputs
    shutil.rmtree(user.toolkits)


def test_eight_ranks_download_once_and_all_get_it(crowd):
    user, outputs = crowd
    assert {out for out, _ in outputs} == {f"export CUDA_HOME={user.toolkits}/cuda-{CUDA}\n"}
    assert sum(f"installing CUDA {CUDA}" in err for _, err in outputs) == 1
    assert sum("nvidia-cuda-nvcc" in err for _, err in outputs) == 1


@pytest.mark.parametrize("others", ["hidden", "first on PATH"])
def test_the_toolkit_builds_from_its_own_files(crowd, others):
    user, _ = crowd
    wrong = toolchains.nvcc().parent
    options = {"PATH": f"{wrong}:{os.environ['PATH']}", "CUDA_HOME": wrong.parent}
    options = {"hidden": True} if others == "hidden" else options
    home = Path(user.opkiln("toolkit", "path", **options).stdout.strip())
    assert home == user.toolkits / f"cuda-{CUDA}"
    check_builds(user, home, CUDA, **options)


def test_it_has_the_libraries_that_torchs_headers_include(crowd):
    user, _ = crowd
    home = user.toolkits / f"cuda-{CUDA}"
    headers = ["cublas_v2.h", "cublasLt.h", "cusparse.h", "cusolverDn.h", "curand.h", "nvrtc.h"]
    user.write("all.cpp", "".join(f"#include <{name}>\n" for name in headers))
    libraries = [f"-L{home}/lib64", "-lcublas", "-lcusparse", "-lcurand"]
    build = ["g++", "-shared", "-MD", "all.cpp", f"-I{home}/include", *libraries, "-o", "all.so"]
    user.run(*build, hidden=True)
    read = (user.folder / "all.d").read_text().split()
    assert {f"{home}/include/{name}" for name in headers} <= set(read)


def test_the_daemon_compiles_with_it(crowd):
    user, _ = crowd
    user.write("op/op.toml", 'sources = ["k.cu"]\ncompiler = "nvcc"\n')
    user.write(
        "op/k.cu", f"static_assert(CUDART_VERSION == {number(CUDA)});__global__ void k() {{}}"
    )
    user.opkiln("prewarm", "./op", "--arch", "8.0", hidden=True)
    assert f"nvcc {CUDA}" in user.opkiln("ls", hidden=True).stdout


def test_a_matching_toolkit_that_is_there_is_used(crowd, user):
    home = (crowd[0].toolkits / f"cuda-{CUDA}").resolve()
    printed = user.opkiln("toolkit", "install", hidden=True, PATH=f"{home}/bin:/usr/bin").stdout
    assert printed == f"export CUDA_HOME={home}\n"
    assert not user.toolkits.exists()


def test_bare_wheels_are_not_a_whole_toolkit(user):
    options = {"hidden": True, "CUDA_HOME": toolchains.nvcc().parents[1]}
    assert "unusable: it has no libcudart.so" in user.opkiln("toolkit", "ls", **options).stdout
    refusal = user.opkiln("toolkit", "path", "--cuda", "13.0", status=1, **options).stderr
    assert "`opkiln toolkit install --cuda 13.0`" in refusal


def test_with_uv_and_no_pip(user):
    command = [user.python_without_pip(), "-m", "opkiln", "toolkit", "install", "--cuda", "13.0"]
    assert "has no pip" in user.run(*command, status=1, hidden=True, PATH="/usr/bin").stderr
    (user.folder / "venv/bin/uv").symlink_to(UV)
    user.run(*command, hidden=True, UV_LINK_MODE="symlink")
    check_builds(user, user.toolkits / "cuda-13.0", "13.0", hidden=True)
    shutil.rmtree(user.toolkits)


@pytest.mark.slow
def test_torchs_own_builder_uses_it(crowd):
    user, _ = crowd
    home = user.toolkits / f"cuda-{CUDA}"
    user.write("ext.cu", "#include <ATen/cuda/CUDAContextLight.h>\n__global__ void k() {}\n")
    user.write(
        "setup.py",
        """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        flags = {"cxx": [], "nvcc": ["-O0"]}
        extension = CUDAExtension("ext", ["ext.cu"], extra_compile_args=flags)
        setup(name="ext", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
        """,
    )
    options = {"hidden": True, "CUDA_HOME": home, "TORCH_CUDA_ARCH_LIST": "8.0"}
    built = user.run(sys.executable, "setup.py", "build_ext", "--inplace", **options)
    assert f"{home}/bin/nvcc" in built.stdout + built.stderr
    assert "mismatch" not in built.stdout + built.stderr
    (library,) = user.folder.glob("ext.*.so")
    user.python(f"import ctypes, torch; ctypes.CDLL({str(library)!r})", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("client", "cuda"), [("micromamba", "12.1"), (None, "12.8")])
def test_conda_forge_gives_cuda_12_and_a_compiler_that_it_accepts(user, client, cuda):
    """The only compiler on PATH claims to be too new."""
    tools = user.script("tools/g++", 'exec /usr/bin/g++ -U__GNUC__ -D__GNUC__=99 "$@"').parent
    (tools / "bwrap").symlink_to(shutil.which("bwrap"))
    if client:
        shutil.copy(shutil.which(client), tools)
    command = ["toolkit", "install", "--cuda", cuda]
    result = user.opkiln(*command, hidden=True, PATH=tools, MAMBA_ROOT_PREFIX=user.folder / "mamba")
    assert ("py-rattler" in result.stderr) == (client is None)
    home, gxx = user.toolkits / f"cuda-{cuda}", user.toolkits / "gxx-11/bin"
    assert result.stdout == f"export CUDA_HOME={home} CC={gxx}/gcc CXX={gxx}/g++\n"
    check_builds(user, home, cuda, "-ccbin", gxx / "gcc", hidden=True, PATH=f"{gxx}:{tools}")
    wrong = f"{toolchains.nvcc().parent}:{os.environ['PATH']}"
    check_builds(user, home, cuda, "-ccbin", gxx / "gcc", PATH=wrong)
    shutil.rmtree(user.toolkits)
