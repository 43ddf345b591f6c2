"""Extensions of a make-believe torch, whose headers compile in milliseconds."""

import json
import sys
from pathlib import Path

LOADER = """
import ctypes, json, os, sys
from opkiln import _native

def encoded(value):
    if isinstance(value, dict):
        return {os.fsencode(name): encoded(each) for name, each in value.items()}
    return [encoded(each) for each in value] if isinstance(value, list) else os.fsencode(value)

fields = {name: encoded(value) for name, value in json.loads(sys.argv[1]).items()}
path, digest, _ = _native.extension(fields, [], False, False)
print(ctypes.CDLL(os.fsdecode(path)).answer())
"""

TORCH = {
    "version.py": "__version__ = '2.0.0'\n",
    "lib/libtorch_cpu.so": "build 1",
    "include/torch/extension.h": "#pragma once\n#include <c10/base.h>\n",
    "include/c10/base.h": """
        #pragma once
        #ifndef BASE
        #define BASE 40
        #endif
        inline int base() { return BASE; }
        """,
}

# With these as well, it is enough of a torch for the embedded Clang.
FOR_CLANG = {
    "include/pybind11/pybind11.h": """
        #pragma once
        #if !defined PYBIND11_COMPILER_TYPE && defined __clang__
        #define PYBIND11_COMPILER_TYPE "_clang"
        #elif !defined PYBIND11_COMPILER_TYPE
        #define PYBIND11_COMPILER_TYPE "_gcc"
        #endif
        namespace pybind11 {
        template <class T, class = void> struct type_caster {};
        inline int abi() { return PYBIND11_COMPILER_TYPE[1] * 10000 + __GXX_ABI_VERSION; }
        }
        """,
    "include/torch/types.h": """
        #pragma once
        #include <c10/base.h>
        #include <cstdlib>
        #define SELF_DEFINED 1
        #ifdef __clang__
        inline int by_clang() { return 1; }
        #else
        inline int by_clang() { return 0; }
        #endif
        inline int overloaded(long) { return 1; }
        namespace at {
        struct Tensor { int add_(int) const { return 1; } int size() const { return 2; } };
        inline int randn() { return 3; }
        template <class F> void parallel_for(const F& f) { f(); }
        template <class T> T sum(const T* x, int n) { T s = 0; while (n--) s += x[n]; return s; }
        }
        namespace c10 { template <class T> int get_type_index() { return sizeof(T); } }
        """,
    "include/torch/extension.h": """
        #pragma once
        #include <torch/types.h>
        #include <pybind11/pybind11.h>
        #include <stdlib.h>
        #define ONLY_IN_EXTENSION 1
        #if LEVEL > 1
        inline int level() { return 2; }
        #else
        inline int level() { return 1; }
        #endif
        inline int overloaded(int) { return 2; }
        static int started = setenv("STARTED", "1", 1);
        """,
}


def source(expression, header="<torch/extension.h>"):
    return f'#include {header}\nextern "C" int answer() {{ return {expression}; }}\n'


class Project:
    """A folder with sources and a torch of its own. An extension is a function `int answer()`."""

    def __init__(self, node, name="project"):
        self.node, self.folder = node, node.folder / name
        for file, text in TORCH.items():
            self.write(f"torch/{file}", text)

    def write(self, name, text):
        return self.node.write(self.folder / name, text)

    def admit_clang(self):
        for file, text in FOR_CLANG.items():
            self.write(f"torch/{file}", text)
        for file in ("Python.h", "patchlevel.h"):
            self.write(f"python/{file}", "")
        return self

    def command(self, *sources, name="ext", cflags=(), cuda_cflags=(), ldflags=(), **fields):
        spec = {
            "name": name,
            "directory": self.folder,
            "sources": [self.folder / each for each in sources],
            "texts": {},
            "cflags": [f"-DTORCH_EXTENSION_NAME={name}", "-fPIC", *cflags],
            "cuda_cflags": cuda_cflags,
            "ldflags": ["-shared", *ldflags],
            "torch_dir": self.folder / "torch",
            "torch_includes": ["include"],
            "python_include": self.folder / "python",
            "python_abi": ".cpython-311.so",
            "cuda_home": "",
            "nvcc": "",
            **fields,
        }
        return [sys.executable, "-c", LOADER, json.dumps(spec, default=str)]

    def answer(self, *sources, env=None, **options):
        return int(self.node.run(*self.command(*sources, **options), **env or {}).stdout)

    def error(self, *sources, env=None, **options):
        return self.node.run(*self.command(*sources, **options), status=1, **env or {}).stderr

    def built(self):
        """What has been compiled since the last call, sorted."""
        return built_since(self.node)


def built_since(node):
    log = Path(node.store, "daemon.log").read_text().splitlines()
    lines = [line.partition(" built ")[2].partition(" with ")[0] for line in log]
    everything = [line for line in lines if line]
    new, node.builds_seen = everything[getattr(node, "builds_seen", 0) :], len(everything)
    return sorted(new)
