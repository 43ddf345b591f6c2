"""A small CUDA package for `opkiln install --lazy`. Its functions need no GPU."""

import contextlib
import csv
import fcntl
import json
import os
import re
import signal
import subprocess
import textwrap

from opkiln._packages.wheel_file import record_row

from support.node import wait_until

SETUP = """
sources += ["binding.cpp", *{sources!r}]
flags += ["-Iinclude"]
os.environ["NVCC_APPEND_FLAGS"] = "-gencode=arch=compute_86,code=[sm_86,compute_86]"
link += ["-lstdc++", f"-L{{cuda_libraries()}}", "-lcudart"]
"""
FIND_CUDA = """
import os
def cuda_libraries():
    return os.environ["CUDA_HOME"] + "/lib64"
"""
HEADER = """
#pragma once
template <class T> T scaled(T value);
long shifted(long value);
inline int& calls() { static int count = 0; return count; }
"""
BINDING = """
#include <stdexcept>
#include "api.h"
extern "C" {
extern void* PyExc_RuntimeError;
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_SetString(void*, const char*);
}
template <class Function> long guarded(Function function) try {
  return function();
} catch (const std::exception& error) {
  const int state = PyGILState_Ensure();
  PyErr_SetString(PyExc_RuntimeError, error.what());
  PyGILState_Release(state);
  return -1;
}
extern "C" long scale(long value) { return guarded([&] { return scaled<long>(value); }); }
extern "C" long shift(long value) { return guarded([&] { return shifted(value); }); }
extern "C" int count() { return calls(); }
"""
FILES = {
    "include/api.h": HEADER,
    "binding.cpp": BINDING,
    "src/scale.cu": """
        #include "api.h"
        #ifdef __CUDA_ARCH__
        #include "../include/device_only.h"
        #endif
        __global__ void fill(float* values) { values[0] = 1; }
        template <class T> T scaled(T value) { ++calls(); return 3 * value; }
        template long scaled<long>(long);
    """,
    "src/shift.cu": """
        #include "api.h"
        #include <stdexcept>
        long shifted(long value) {
          ++calls();
          return value < 0 ? throw std::range_error("it is negative") : value + 100;
        }
    """,
    "include/device_only.h": "",
    "attn/__init__.py": "import ctypes, torch\nlib = ctypes.PyDLL(__path__[0] + '/lib.so')\n",
}
ON_DEMAND = {"OPKILN_LAZY_JOBS": "0"}


def system_cuda():
    return re.search(r"release (\d+\.\d+)", subprocess.getoutput("nvcc --version"))[1]


def offer(index, files=(), setup=""):
    files = {name: textwrap.dedent(text) for name, text in {**FILES, **dict(files)}.items()}
    sources = [name for name in files if name.endswith(".cu")]
    script = FIND_CUDA + SETUP.format(sources=sources) + textwrap.dedent(setup)
    return index.sdist("attn", setup=script, files=files)


class LazyInstall:
    """The package `attn` in a venv, with no background build unless one is asked for."""

    def __init__(self, venv):
        self.venv = venv
        venv.env.update(ON_DEMAND, TORCH_CUDA_ARCH_LIST="8.6")

    def install(self, *arguments, **options):
        return self.venv.own("install", "--lazy", "attn", *arguments, **options).stderr

    @property
    def folder(self):
        return next(self.venv.site.glob("attn.lazy-*"), None)

    def deferred(self):
        plan = json.loads((self.folder / "plan.json").read_text())
        return {file["source"]: file["name"] for file in plan["libraries"][0]["files"]}

    def file(self, source, ending):
        return self.folder / f"built/{self.deferred()[source]}.{ending}"

    def start(self, code, **options):
        code = f"from attn import lib\n{textwrap.dedent(code)}"
        return self.venv.start(self.venv.interpreter, "-B", "-u", "-c", code, cwd="/", **options)

    def run(self, code, status=0, **options):
        process = self.start(code, **options)
        printed, said = process.communicate()
        assert process.returncode == status, said
        return printed.strip(), said

    @contextlib.contextmanager
    def claimed(self, source):
        """As if another process were building it."""
        with self.file(source, "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def background_process(self):
        """Its id, while it runs."""
        for lock in self.venv.site.glob("attn.lazy-*/built/background"):
            with contextlib.suppress(OSError, IndexError):
                number = int(lock.read_text().split()[1])
                with open(f"/proc/{number}/cmdline") as command:
                    if str(lock.parents[1]) in command.read():
                        return number
        return None

    def idle_compiles(self):
        """The processes that the background build has started with the idle policy."""
        number = self.background_process()
        with contextlib.suppress(OSError), open(f"/proc/{number}/task/{number}/children") as file:
            children = map(int, file.read().split())
            return [each for each in children if os.sched_getscheduler(each) == os.SCHED_IDLE]
        return []

    def hurry_until(self, condition):
        """Other tests may leave no idle cycles."""

        def hurry():
            for process in self.idle_compiles():
                with contextlib.suppress(OSError), open(f"/proc/{process}/autogroup", "w") as group:
                    group.write("0")
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, process, 0)
                    os.sched_setscheduler(process, os.SCHED_OTHER, os.sched_param(0))
            return condition()

        wait_until(hurry, 180)

    def stop_background(self):
        if number := self.background_process():
            with contextlib.suppress(ProcessLookupError):
                os.kill(number, signal.SIGKILL)
            wait_until(lambda: not self.background_process())

    def assert_whole(self):
        """RECORD lists exactly the package's files as they are, and none has stubs."""
        site = self.venv.site
        (record,) = site.glob("attn-*.dist-info/RECORD")
        self.hurry_until(lambda: not self.folder and ".lazy-" not in record.read_text())
        rows = [row for row in csv.reader(record.read_text().splitlines()) if ".pyc" not in row[0]]
        files = [it for top in site.glob("attn*") for it in top.rglob("*") if it.is_file()]
        assert {site / row[0] for row in rows} == {it for it in files if it.suffix != ".pyc"}
        for row in (row for row in rows if row[1]):
            assert ",".join(row) + "\n" == record_row(row[0], site / row[0])
        assert b"opkiln" not in (site / "attn/lib.so").read_bytes()
