"""NVIDIA's wheels and conda-forge's packages, installed as a user would."""

import os
import re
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


def cuda_home(user, **options):
    return Path(user.opkiln("toolkit", "path", **{"hidden": True, **options}).stdout.strip())


def check_builds(user, home, cuda, *flags, **options):
    """It builds a library from its own files alone, as torch's builder would call it."""
    user.write("kernel.cu", KERNEL)
    nvcc = [home / "bin/nvcc", *flags, f"-I{home}/include", "-Xcompiler=-fPIC", "-MD", "-c"]
    user.run(*nvcc, "kernel.cu", **options)
    link = ["g++", "-shared", "kernel.o", f"-L{home}/lib64", "-lcudart", "-o", "kernel.so"]
    linked = user.run(*link, f"-Wl,--trace,-rpath,{home}/lib64", **options).stdout.split()
    read = (user.folder / "kernel.d").read_text().split()
    toolkit = (home / "bin/nvcc").resolve().parents[1]
    for name in ("cuda_runtime.h", "host_config.h", "cub/version.cuh", "libcudart.so"):
        files = [Path(file).resolve() for file in read + linked if file.endswith(f"/{name}")]
        assert files and all(toolkit in file.parents for file in files), name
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
    assert {out for out, _ in outputs} == {f"export CUDA_HOME={cuda_home(user)}\n"}
    assert sum(f"installing CUDA {CUDA}" in err for _, err in outputs) == 1
    assert sum("installing cuobjdump" in err for _, err in outputs) == 1
    assert all(line.startswith("opkiln: ") for _, err in outputs for line in err.splitlines())


@pytest.mark.parametrize("others", ["hidden", "first on PATH"])
def test_the_toolkit_builds_from_its_own_files(crowd, others):
    user, _ = crowd
    wrong = toolchains.nvcc().parent
    options = {"PATH": f"{wrong}:{os.environ['PATH']}", "CUDA_HOME": wrong.parent}
    options = {"hidden": True} if others == "hidden" else options
    home = cuda_home(user, **{"hidden": False, **options})
    assert (home / "bin/nvcc").samefile(user.toolkits / f"cuda-{CUDA}/bin/nvcc")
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


def check_driver_is_not_stubbed(user, library):
    dynamic = user.run("readelf", "-d", library).stdout
    assert "[libcuda.so.1]" in dynamic and "[libnvidia-ml.so.1]" in dynamic
    assert "stubs" not in dynamic and "linker" not in dynamic
    found = user.opkiln("run", "--", "ldd", library, hidden=True).stdout
    assert not re.search(r"lib(cuda|nvidia-ml)\.so\.1 => .*opkiln", found)


def write_sources_that_need_everything(user):
    nvidia = Path(metadata.distribution("torch").locate_file("nvidia"))
    nccl = re.search(r"NCCL_VERSION_CODE (\d+)", (nvidia / "nccl/include/nccl.h").read_text())[1]
    headers = "cuda nvml nvrtc cublasLt curand cufft cuda_profiler_api nvtx3/nvToolsExt cudnn nccl"
    calls = "cuInit cuMemAlloc cuLaunchKernel nvmlInit nvrtcVersion cublasLtCreate curandGetVersion"
    calls += " cufftCreate cudnnCreate ncclGetVersion"
    user.write(
        "all.c",
        "#define CUDA_API_PER_THREAD_DEFAULT_STREAM\n"
        + "".join(f"#include <{name}.h>\n" for name in headers.split())
        + f'_Static_assert(NCCL_VERSION_CODE == {nccl}, "another NCCL");\n'
        + f"void* functions[] = {{{', '.join(calls.split())}}};\n",
    )


def test_a_link_as_setuptools_makes_it_needs_no_driver(crowd):
    user, _ = crowd
    write_sources_that_need_everything(user)
    names = "cuda nvidia-ml nvrtc cublasLt curand cufft cudnn nccl nvshmem_host"
    script = "gcc -fPIC -I$CUDA_HOME/include -include nvshmem_host.h -E all.c >/dev/null"
    script += " && gcc -fPIC -I$CUDA_HOME/include -c all.c && $CUDA_HOME/bin/cuobjdump --version"
    script += " && gcc -shared all.o -o all.so -Wl,-z,defs,-rpath,$CUDA_HOME/lib64"
    script += " -L$CUDA_HOME/lib64 " + " ".join(f"-l{name}" for name in names.split())
    user.opkiln("run", "--", "sh", "-c", script, hidden=True)
    check_driver_is_not_stubbed(user, "all.so")


@pytest.mark.extended
def test_cmake_finds_it_all_and_links_a_program_with_no_driver(crowd):
    user, _ = crowd
    write_sources_that_need_everything(user)
    user.write("kernel.cu", "#include <cooperative_groups.h>\n__global__ void k() {}\n")
    user.write("main.c", "extern void* functions[];\nint main(void) { return !functions[0]; }\n")
    user.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.18)
        project(all C CUDA)
        find_package(CUDAToolkit REQUIRED)
        find_library(CUDNN cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} REQUIRED)
        find_library(NCCL nccl HINTS $ENV{CUDA_HOME}/lib REQUIRED)
        add_library(everything SHARED all.c kernel.cu)
        target_link_libraries(everything PRIVATE CUDA::cuda_driver CUDA::nvml CUDA::nvrtc
                              CUDA::cublas CUDA::cublasLt CUDA::curand CUDA::cufft ${CUDNN} ${NCCL})
        add_executable(main main.c)
        target_link_libraries(main everything)
        """,
    )
    script = "cmake -B built && cmake --build built"
    user.opkiln("run", "--", "sh", "-c", script, hidden=True, CUDAARCHS="80")
    check_driver_is_not_stubbed(user, "built/libeverything.so")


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
    said = user.opkiln("toolkit", "install", hidden=True, PATH=f"{home}/bin:/usr/bin").stderr
    assert f" is in {home}," in said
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
    assert (user.folder / "mamba").exists() == (client is not None)
    home, gxx = user.toolkits / f"cuda-{cuda}", user.toolkits / "gxx-11/bin"
    assert result.stdout == f"export CUDA_HOME={home} CC={gxx}/gcc CXX={gxx}/g++\n"
    check_builds(user, home, cuda, "-ccbin", gxx / "gcc", hidden=True, PATH=f"{gxx}:{tools}")
    user.run(home / "bin/cuobjdump", "--list-elf", "kernel.so")
    assert (home / "include/nvml.h").exists() and (home / "lib64/stubs/libcuda.so").exists()
    wrong = f"{toolchains.nvcc().parent}:{os.environ['PATH']}"
    check_builds(user, home, cuda, "-ccbin", gxx / "gcc", PATH=wrong)
    shutil.rmtree(user.toolkits)


@pytest.mark.slow
def test_cuda_12_8_gets_a_compiler_and_sysroot_where_glibc_declares_sinpi(user):
    """As glibc does from 2.41 on, and CUDA's headers do otherwise."""
    user.write(
        "glibc/math.h", '#include_next <math.h>\nextern "C" double sinpi(double) noexcept;\n'
    )
    user.write("glibc/cmath", "#include_next <cmath>\n#include <math.h>\n")
    tools = user.script("tools/g++", f'exec /usr/bin/g++ -isystem {user.folder}/glibc "$@"').parent
    for name in ("bwrap", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    printed = user.opkiln("toolkit", "install", "--cuda", "12.8", hidden=True, PATH=tools).stdout
    assert printed.endswith(f" CXX={user.toolkits}/gxx-11/bin/g++\n")
    user.write("kernel.cu", KERNEL)
    nvcc = [user.toolkits / "cuda-12.8/bin/nvcc", "-c", "kernel.cu"]
    assert "sinpi" in user.run(*nvcc, "-ccbin", tools / "g++", status=2, PATH=tools).stderr
    user.opkiln("cc", *nvcc, hidden=True, PATH=tools)

    user.pretend_torch("12.8")
    user.write("start.c", "int cuInit(unsigned);\nint start(void) { return cuInit(0); }\n")
    user.write("main.c", "int start(void);\nint main(void) { return start(); }\n")
    script = "$CC -shared -fPIC start.c -lcuda -o libstart.so && $CC main.c -L. -lstart"
    compiler = user.toolkits / "gxx-11/bin/gcc"
    user.opkiln("run", "--", "/bin/sh", "-c", script, hidden=True, PATH=tools, CC=compiler)
    shutil.rmtree(user.toolkits)
