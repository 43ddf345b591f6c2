"""`opkiln install -e`, with setuptools and hatchling."""

import os
import signal
import sys

import pytest
from support import toolchains
from support.node import wait_until

SETUP = """
import os, sys, time
from setuptools import Extension, setup
extension = Extension("mine.c", ["a.c", "b.c"])
setup(name="mine", version="1", packages=["mine"], ext_modules=[extension])
if "PAUSE" in os.environ and "editable_wheel" in sys.argv:
    open("paused", "w").close()
    time.sleep(600)
"""
MODULE = """
#include <Python.h>
const char* text(void);
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "c"};
PyMODINIT_FUNC PyInit_c(void) { definition.m_doc = text(); return PyModule_Create(&definition); }
"""


@pytest.fixture
def tools():
    """Options with which an installer finds the backends."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "setuptools",
        "hatchling",
        "editables",
    ]
    return ["--find-links", toolchains.installed("backends", [*command, "-d"])]


def test_only_what_changed_is_rebuilt_and_a_failure_changes_nothing(venv, tools):
    for name, text in {"setup.py": SETUP, "a.c": MODULE, "mine/__init__.py": ""}.items():
        venv.write(f"project/{name}", text)
    command = ["install", *tools, "-e", "project"]

    def edit(body):
        venv.write("project/b.c", f"const char* gone(void);\nconst char* text(void) {{ {body}; }}")

    edit('return "first"')
    venv.own(*command)
    edit('return "second"')
    assert "2 of 2 files done, 1 from the cache" in venv.own(*command).stderr
    before = venv.files(), venv.files(venv.folder / "project/mine")

    edit("return gone()")
    assert "undefined symbol: gone" in venv.own(*command, status=1).stderr
    assert (venv.files(), venv.files(venv.folder / "project/mine")) == before

    edit('return "third"')
    process = venv.start(venv.interpreter, "-m", "opkiln", *command, PAUSE="1")
    wait_until((venv.folder / "project/paused").exists)
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    assert "that was cut short" in venv.own("repair").stderr
    assert (venv.files(), venv.files(venv.folder / "project/mine")) == before
    code = "from mine import c; print(c.__doc__)"
    assert venv.run(venv.interpreter, "-c", code).stdout == "second\n"
    assert "wheel" not in {each["kind"] for each in venv.report("ls")}


def test_a_backend_gets_what_it_asks_for(make_venv, tools):
    venv = make_venv("pip", torch=None)
    system = "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n"
    venv.write("project/pyproject.toml", f"{system}[project]\nname = 'mine'\nversion = '1'\n")
    source = venv.write("project/mine/__init__.py", "")
    venv.own("install", *tools, "-e", "project")
    assert venv.value("mine.__file__") == str(source)
