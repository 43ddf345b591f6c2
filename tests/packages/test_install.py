"""`opkiln install` and `repair` on packages that each get one thing wrong.

They read few of torch's headers, and so compile in seconds.
"""

import shutil
import textwrap

import pytest
from opkiln._packages.library import Library
from support import toolchains

SETUP = """
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
sources = ["host.cpp", "device.cu"]
{prologue}
targets = [f"-gencode=arch=compute_{{each}},code=sm_{{each}}" for each in (70, 80, 90)]
flags = {{"cxx": ["-std=c++17"], "nvcc": ["-std=c++17", *targets]}}
setup(
    name="{name}",
    version="{version}",
    py_modules=["{name}_python"],
    ext_modules=[CUDAExtension("{name}", sources, extra_compile_args=flags)],
    cmdclass={{"build_ext": BuildExtension.with_options(use_ninja={ninja})}},
)
"""
HOST = """
#include <Python.h>
#include <cuda_runtime_api.h>
{extra}
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}"}};
PyMODINIT_FUNC PyInit_{name}() {{
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "cuda", CUDART_VERSION);
  PyModule_AddIntConstant(module, "standard", __cplusplus);
  return module;
}}
"""
PYPROJECT = '[build-system]\nrequires = ["setuptools", "torch>=2", "psutil"]\n'


def offer(user, name, version=1, prologue="", extra="", ninja=True, files=None):
    """Puts an sdist on the user's index."""
    values = {
        "name": name,
        "version": version,
        "prologue": prologue,
        "extra": extra,
        "ninja": ninja,
    }
    files = files or {
        "setup.py": SETUP.format(**values),
        "pyproject.toml": PYPROJECT,
        "host.cpp": HOST.format(**values),
        "device.cu": "__global__ void fill(int* x) { *x = 1; }\n",
        f"{name}_python.py": f"version = {version}\n",
    }
    files["PKG-INFO"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    folder = f"{name}-{version}"
    for file, text in files.items():
        user.write(f"projects/{folder}/{file}", textwrap.dedent(text))
    return shutil.make_archive(user.index / folder, "gztar", user.folder / "projects", folder)


def library_of(user, name):
    (path,) = user.site.glob(f"{name}.*.so")
    return path


@pytest.mark.parametrize("tool, ninja", [("pip", True), ("uv", False)])
def test_a_package_is_built_for_this_torch_and_gpu_once(make_installer, tool, ninja):
    user = make_installer(tool)
    downloads = 'import psutil\nassert os.environ.get("PLAIN_FORCE_BUILD") == "TRUE", "downloads"'
    offer(user, "plain", prologue=downloads, ninja=ninja)
    wrong = toolchains.nvcc().parents[1]
    variables = {"CUDA_HOME": wrong, "PATH": f"{wrong}/bin:/usr/bin:/bin", "DB_PASS": "hunter2"}
    first = user.own("install", "plain", **variables)
    for words in ("2 of 2 files done, 0 from", "only sm_80 of 3", "needs C++20", ".so loads"):
        assert first.stderr.count(words) == 1, first.stderr
    assert first.stdout.endswith("Installed plain 1\n")
    check = "import plain; print(f'{plain.cuda // 1000}.{plain.cuda % 1000 // 10}', plain.standard)"
    assert user.evaluate(check) == user.evaluate("print(torch.version.cuda, 202002)")
    assert Library(str(library_of(user, "plain"))).targets() == {"sm_80"}
    assert not list(user.site.glob("psutil*")), "a build tool went into the environment"
    assert "hunter2" not in (user.site / "plain-1.dist-info/opkiln_recipe.json").read_text()
    again = user.own("install", "--force-reinstall", "plain", OPKILN_NO_COMPILE="1", PS1="(two)")
    assert "plain 1 is from the local cache" in again.stderr


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_isolated_builds_under_run_hit_the_cache(make_installer, tool):
    user = make_installer(tool)
    files = {
        "pyproject.toml": """
            [build-system]
            requires = ["scikit-build-core"]
            build-backend = "scikit_build_core.build"
            [project]
            name = "isolated"
            version = "1"
        """,
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.18)
            project(isolated C CUDA)
            add_library(isolated SHARED one.c two.cu)
            install(TARGETS isolated DESTINATION .)
        """,
        "one.c": "int one(void) { return 1; }\n",
        "two.cu": "__global__ void two() {}\n",
    }
    offer(user, "isolated", files=files)
    pip = [user.interpreter, "-m", "pip"] if tool == "pip" else [user.env["UV"], "pip"]
    # Given the installer itself, `run` would take its builds over.
    install = [*pip, "install", "--force-reinstall", "--no-cache-dir"]
    command = ["run", "--", "env", "-u", "PYTHONPATH", *install, "isolated"]
    for _ in range(2):
        user.own(*command, VIRTUAL_ENV=user.interpreter.parents[1])
    built = [each for each in user.report("ls") if each["op"] == "isolated"]
    assert sorted(each["variant"] for each in built) == ["one.c", "two.cu"]
    assert Library(str(user.site / "libisolated.so")).has_device_code
    if tool == "uv":  # CMake's own test programs do not keep a folder's wheel from the cache.
        folder = user.folder / "projects/isolated-1"
        assert "not cached" not in user.own("install", folder).stderr
        assert "is from the local cache" in user.own("install", folder).stderr


@pytest.mark.parametrize(
    "fault, words",
    [
        ({"extra": "int broken = undeclared;"}, ["host.cpp:4:", "undeclared"]),
        ({"extra": "int absent(); int used = absent();"}, ["does not load", "undefined symbol"]),
        ({"prologue": "sources.pop()"}, ["left out its CUDA part", "FORCE_CUDA=0"]),
        ({"prologue": "import not_here"}, ["ModuleNotFoundError", "needs the module not_here"]),
    ],
)
def test_a_failure_is_short_and_leaves_the_environment_as_it_was(user, fault, words):
    offer(user, "faulty", 1)
    if not list(user.site.glob("faulty-1*")):
        user.own("install", "faulty==1")
    offer(user, "faulty", 2, **fault)
    before = user.files()
    said = user.own("install", "faulty==2", "wheel", status=1).stderr
    assert all(word in said for word in words) and said.count("\n") < 18, said
    assert user.files() == before
    assert user.evaluate("import faulty, faulty_python; print(faulty_python.version)") == "1"


def test_repair_rebuilds_what_was_built_for_another_torch(user):
    symbol = "namespace c10 { int gone(); }\nint used = c10::gone();"
    user.own("install", offer(user, "aged"))
    source = user.write("aged.cpp", symbol)
    torch = user.site / "torch/lib"
    link = [f"-L{torch}", "-Wl,--no-as-needed", "-lc10", "-o", library_of(user, "aged")]
    user.run("g++", "-shared", "-fPIC", source, *link)
    assert (
        "undefined symbol"
        in user.run(user.interpreter, "-c", "import torch, aged", status=1).stderr
    )
    assert "Run `opkiln repair aged`" in user.own("doctor", status=1).stdout
    assert user.own("repair").stdout == "Installed aged 1\n"
    assert user.evaluate("import aged; print(aged.standard)") == "202002"
    assert "No installed package needs repair" in user.own("repair").stdout
    assert "absent is not installed" in user.own("repair", "absent", status=1).stderr


def test_a_request_must_name_something(node):
    for command in (["install"], ["wheel", "--arch", "9.0"]):
        assert "name a package" in node.opkiln(*command, status=2).stderr
    assert '"nine"' in node.opkiln("install", "--arch", "nine", "x", status=1).stderr
