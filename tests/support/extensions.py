"""Extensions of a make-believe torch, whose headers compile in milliseconds."""

import json
import sys
from pathlib import Path

from support.node import wait_until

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

    def precompile(self, file, **options):
        """Edits a source that has been built once, and waits for the header that this begins."""
        before = self.precompiled()
        self.write(file, (self.folder / file).read_text() + "\n")
        self.answer(file, **options)
        wait_until(lambda: self.precompiled() > before)
        wait_until(lambda: any(row["kind"] == "pch" for row in self.node.report("ls")))

    def precompiled(self):
        return (self.node.store / "daemon.log").read_text().count("built torch torch/extension.h")

    def built(self):
        """What has been compiled since the last call, sorted."""
        return built_since(self.node)


def built_since(node):
    log = Path(node.store, "daemon.log").read_text().splitlines()
    lines = [line.partition(" built ")[2].partition(" with ")[0] for line in log]
    everything = [line for line in lines if line]
    new, node.builds_seen = everything[getattr(node, "builds_seen", 0) :], len(everything)
    return sorted(new)
