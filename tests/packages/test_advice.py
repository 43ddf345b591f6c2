"""Each remedy that a failed build names is followed here, and then the build must succeed."""

import html
import re
from pathlib import Path

import pytest
from support import toolchains


@pytest.fixture
def venv(make_venv):
    return make_venv(torch=None)


def project(index, source, setup="", name="a.c", files=None):
    files = {name: source, **(files or {})}
    return index.project("demo", native=False, setup=f"sources = [{name!r}]\n{setup}", files=files)


def failure(venv, folder, **options):
    """The lines between the first and the last of the message."""
    said = venv.own("install", folder, status=1, **options).stderr
    return said.partition("does not build:\n")[2].partition("\nIts whole output")[0].splitlines()


@pytest.mark.parametrize(
    "source",
    [
        '#include "heder.h"\n',
        "int f(void) { return undeclred; }\n",
        'int f(void) { return undeclred + sizeof("cc1: out of memory allocating"); }\n',
    ],
)
def test_a_typo_gets_the_compilers_error_and_no_advice(venv, index, source):
    error, *rest = failure(venv, project(index, source))
    assert re.match(r"a\.c:1:\d+: (fatal )?error", error)
    assert all(re.match(r" *\d* \|", line) for line in rest), rest
    venv.own("explain", "demo", "--timeline=page.html")
    assert error in html.unescape((venv.folder / "page.html").read_text())


def test_a_checkout_without_its_submodule(venv, index):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@a", "-c", "protocol.file.allow=always"]
    library = venv.write("library/number.h", "#define NUMBER 1\n").parent
    origin = project(
        index, "#include <number.h>\nint n = NUMBER;\n", "flags = ['-Ivendor/library']"
    )
    for folder in (library, origin):
        venv.run(*git, "init", cwd=folder)
        if folder == origin:
            venv.run(*git, "submodule", "add", library, "vendor/library", cwd=folder)
        venv.run(*git, "add", ".", cwd=folder)
        venv.run(*git, "commit", "-m", "Start", cwd=folder)
    venv.run(*git, "clone", origin, "clone")
    (command,) = re.findall(r"Run `git (.*)`", failure(venv, "./clone")[-1])
    venv.run(*git, *command.split(), cwd=venv.folder / "clone")
    venv.own("install", "./clone")


@pytest.mark.slow
def test_a_limit_on_memory(make_venv, index):
    venv = make_venv("pip", torch=None)
    source = "template <int A, int B> struct S { S<A - 1, 2 * B> a; S<A - 1, 2 * B + 1> b; };\n"
    source += "template <int B> struct S<0, B> {};\nS<18, 1> s;\n"
    folder = project(index, source, name="a.cpp")
    install = [venv.interpreter, "-m", "opkiln", "install", folder]
    said = venv.run("prlimit", f"--as={800 << 20}", *install, status=1).stderr
    assert "ran out of memory" in said and "`opkiln daemon stop`" in said, said
    venv.own("daemon", "stop")
    venv.run(*install)


def test_a_library_in_another_folder(venv, index):
    folder = project(index, "int n;", "link = ['-lelsewhere']")
    assert "libelsewhere.so, or name its folder in LIBRARY_PATH" in failure(venv, folder)[-1]
    source = venv.write("lib/empty.c", "")
    venv.run("gcc", "-shared", source, "-o", "lib/libelsewhere.so")
    venv.own("install", folder, LIBRARY_PATH=source.parent, LD_LIBRARY_PATH=source.parent)


def test_a_missing_module(venv, index):
    folder = project(index, "int n;", "import helper")
    assert failure(venv, folder)[-1] == "Its build needs the module helper. Install that first."
    venv.own("install", index.wheel("helper", "1.0"))
    venv.own("install", folder)


@pytest.mark.parametrize("module", ["os.gone", "own"])
def test_no_package_is_advised_for_a_module_that_none_would_bring(venv, index, module):
    folder = project(index, "int n;", f"import {module}", files={"src/own.py": ""})
    assert "Install" not in "".join(failure(venv, folder))


def test_a_member_that_cuda_13_removed(venv, index):
    source = (
        "#include <cuda_runtime_api.h>\nint rate(int device) { int value = 0; %s; return value; }"
    )
    home = toolchains.nvcc().parents[1]
    setup = f"flags, link = ['-I{home}/include'], ['-L{home}/lib', '-lcudart_static', '-lstdc++']"
    old = source % "cudaDeviceProp all; value = all.clockRate"
    (edit,) = re.findall(r"with (.*)\.", failure(venv, project(index, old, setup, "a.cpp"))[-1])
    venv.own("install", project(index, source % edit, setup, "a.cpp"))


def cuda_project(venv, index, source):
    home = toolchains.nvcc().parents[1]
    venv.env["PATH"] = f"{home}/bin:/usr/bin:/bin"
    return project(index, source, f"link = ['-L{home}/lib', '-lcudart_static', '-lstdc++']", "a.cu")


def test_a_texture_reference(venv, index):
    old = "texture<float> table;\n__global__ void get(float* x) { *x = tex1Dfetch(table, 0); }"
    new = "__global__ void get(float* x, cudaTextureObject_t t) { *x = tex1Dfetch<float>(t, 0); }"
    said = failure(venv, cuda_project(venv, index, old))
    assert said[0].startswith("a.cu(1)") and "Use a cudaTextureObject_t" in said[-1]
    venv.own("install", cuda_project(venv, index, new))


@pytest.mark.slow
@pytest.mark.parametrize("header", ["google/dense_hash_map", "libaio.h", "infiniband/verbs.h"])
def test_a_header_of_a_debian_package(venv, index, header):
    if Path("/usr/include", header).exists():
        pytest.skip("this machine has that header")
    folder = project(index, f"#include <{header}>\n", name="a.cpp")
    (package,) = re.findall(r"Debian calls (.*)\.", failure(venv, folder)[-1])
    venv.run("apt-get", "download", package)
    venv.run("dpkg", "-x", *venv.folder.glob("*.deb"), "root")
    venv.own("install", folder, CPATH=venv.folder / "root/usr/include")


FOR_TORCH = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
modules = [CUDAExtension("advised", ["a.cu"])]
builder = BuildExtension.with_options(no_python_abi_suffix=True)
setup(name="advised", ext_modules=modules, cmdclass={"build_ext": builder})
"""


def torch_project(user, source):
    user.write("advised/a.cu", f"__global__ void nothing() {{}}\n{source}")
    return user.write("advised/setup.py", FOR_TORCH).parent


@pytest.mark.slow
def test_no_gpu_or_an_unknown_one_is_named(user):
    folder = torch_project(user, "")
    assert "Correct --arch" in failure(user, folder, TORCH_CUDA_ARCH_LIST="9.9")[-1]
    advice = failure(user, folder, TORCH_CUDA_ARCH_LIST=None)[-1]
    user.own("install", folder, *re.search(r'(--arch) "(.*)"', advice).groups())


@pytest.mark.slow
def test_thcs_state_and_tensors(user):
    lines = ["#include <ATen/Context.h>", "#include <THC/THC.h>"]
    lines += ["THCState* state = at::globalContext().lazyInitCUDA();"]
    lines += ["long rank(THCudaTensor* x) { return THCudaTensor_nDimension(0, x); }"]
    error, *_, advice = failure(user, torch_project(user, "\n".join(lines)))
    assert "a.cu(4)" in error and advice.endswith("Delete that line.")
    del lines[2]
    error, *_, advice = failure(user, torch_project(user, "\n".join(lines)))
    assert "a.cu(4)" in error and re.match("THCudaTensor .* to ATen", advice)
    lines[2] = "#include <ATen/core/Tensor.h>\nlong rank(const at::Tensor& x) { return x.dim(); }"
    user.own("install", torch_project(user, "\n".join(lines)))


SWALLOWING = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

class Forgiving(BuildExtension):
    def build_extensions(self):
        try:
            super().build_extensions()
        except RuntimeError:
            self.extensions = []

modules = [CUDAExtension("quiet", ["a.cu"])]
setup(name="quiet", ext_modules=modules, cmdclass={"build_ext": Forgiving})
"""


def test_an_error_that_the_build_swallows_is_shown(user):
    folder = user.write("quiet/setup.py", SWALLOWING).parent
    user.write(folder / "a.cu", "__global__ void fill(int* x) { *x = undeclared; }\n")
    assert re.search(r"a\.cu\(1\): error.*undeclared", failure(user, folder)[0])
