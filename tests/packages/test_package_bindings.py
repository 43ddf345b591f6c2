"""A package's bindings go to the embedded Clang, and to its own compiler if that does not work."""

import shutil
import textwrap

import pytest
from support.extensions import FOR_CLANG, TORCH
from support.installs import wheels

HEADERS = {f"torch/{name}": textwrap.dedent(text) for name, text in {**TORCH, **FOR_CLANG}.items()}
HEADERS["torch/include/c10/odd.h"] = """
#ifdef __clang__
int absent();
#define ODD absent()
#else
#define ODD 5
#endif
"""
SETUP = """
import sysconfig
sources.append("binding.cpp")
flags += ["-I{folder}/torch/include", "-I" + sysconfig.get_path("include")]
link += {link}
"""
BINDING = """#include <torch/extension.h>
#include <c10/odd.h>
extern "C" int answer() {{ int value = {}; return 10 * value + by_clang(); }}
"""


@pytest.fixture
def install(make_venv, index):
    venv = make_venv()
    for name, text in HEADERS.items():
        venv.write(name, text)

    def run(expression, link=(), status=0, **variables):
        setup = SETUP.format(folder=venv.folder, link=list(link))
        index.sdist("scan", setup=setup, files={"binding.cpp": BINDING.format(expression)})
        said = venv.own("install", "scan", status=status, **{"CC": None, "CXX": None, **variables})
        answer = None if status else int(venv.value("scan.lib.answer()"))
        return answer, said.stderr

    return run


@pytest.mark.parametrize(
    ("named", "answer"), [({}, 401), ({"CXX": "g++"}, 400), ({"CC": "gcc"}, 400)]
)
def test_clang_compiles_them_unless_a_compiler_is_named(install, named, answer):
    assert install("base()", **named)[0] == answer


@pytest.mark.parametrize("link", [[], ["-Wl,-z,defs"]], ids=["load", "link"])
def test_its_own_compiler_decides_after_a_failed(install, link):
    answer, said = install("ODD", link)
    assert answer == 50 and "built again without the embedded Clang" in said


def test_an_error_in_a_source_is_in_its_compilers_words(install):
    _, said = install("missing", status=1)
    assert "was not declared in this scope" in said and "built again" not in said


@pytest.mark.parametrize(("own", "has_debug_info"), [([], False), (["-g"], True)])
def test_only_pythons_own_g_is_left_out(make_venv, index, own, has_debug_info):
    setup = f"""
        from setuptools import Extension, setup
        extension = Extension("plain.lib", ["lib.c"], extra_compile_args={own})
        setup(name="plain", version="1.0", packages=["plain"], ext_modules=[extension])
    """
    files = {"setup.py": textwrap.dedent(setup), "lib.c": "int f(void) { return 1; }\n"}
    files["pyproject.toml"] = '[build-system]\nrequires = ["setuptools"]\n'
    for wheel in wheels().glob("setuptools-*"):
        index.offer("setuptools", shutil.copy(wheel, index.folder))
    venv = make_venv()
    project = index.project("plain", files=files, native=False)
    venv.own("install", project, CFLAGS=None)
    (library,) = venv.site.glob("plain/lib.*.so")
    assert (b".debug_info" in library.read_bytes()) == has_debug_info
