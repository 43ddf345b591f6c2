"""Finds a kernel's source from its symbol, and builds it as host code under the sanitizers."""

import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

import tomllib
from errors import DriverError, Result, require

_SHIM = Path(__file__).resolve().parents[1] / "shim"
_KERNELS = Path(__file__).resolve().parents[3] / "kernels"

_LANGUAGE = ["-x", "c++", "-std=c++14", "-nostdinc", "-w"]
_FLAGS = [
    *("-O0", "-gline-tables-only", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fno-threadsafe-statics", "-fno-strict-aliasing", "-fno-math-errno"),
    "-ftrivial-auto-var-init=pattern",
    *("-fsanitize=address,undefined", "-fno-sanitize=function,vptr", "-fno-sanitize-recover=all"),
    "-fsanitize-address-use-after-return=never",
]

# The namespace gives __shared__ variables in templates internal linkage, without which ASan does
# not guard them.
_UNIT = """namespace {{
{source}
}}
static const shim::Variable shim_variables[] = {{{variables}{{}}}};
extern "C" __attribute__((visibility("default"))) const shim::Kernel shim_kernel =
    shim::Entry<{pointer}, &{name}>::describe(shim_variables);
"""

_DYNAMIC_SHARED = re.compile(r"\bextern\b([^;{}]*?)\b__shared__\b([^;]*?)(\w+)\s*\[\s*\]")


def _run(*command, text=None):
    # The caller's environment may be made to hide or break compilers.
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, env={"PATH": os.defpath}, check=False
    )
    require(done.returncode == 0, Result.UNKNOWN, f"the shim build failed:\n{done.stderr}")
    return done.stdout


def _check_copies(ir):
    """UBSan does not check the alignment of a copied struct, which is how kernels load 16 bytes."""

    def checked(copy):
        operands = re.findall(r"ptr align (\d+) (%[\w.]+)", copy[1])
        checks = (
            f"  call void @shim_check_alignment(ptr {p}, i64 {n}){copy[2]}\n" for n, p in operands
        )
        return "".join(checks) + copy[0]

    ir = re.sub(r"  call void @llvm\.memcpy(.*\))(.*)", checked, ir)
    return ir + "declare void @shim_check_alignment(ptr, i64)\n"


class Builder:
    def __init__(self, folder, compiler, sources):
        self._folder, self._compiler = Path(folder), compiler
        self._registered = [(Path(path), {}, []) for path in sources]

    def add_source(self, path, defines, include_dirs):
        self._registered.append((Path(path), defines, include_dirs))

    def library_for(self, symbol, variable_symbols):
        """Also returns the symbols of those variables that the source declares for the device."""
        names = _run("c++filt", "--no-params", symbol, *variable_symbols)
        name, *variables = re.sub(
            r"\(anonymous namespace\)::|_INTERNAL_\w+::", "", names
        ).splitlines()
        source = _DYNAMIC_SHARED.sub(
            r"static \1 \2* const \3 = shim::DynamicShared{}", self._find_source(name)
        )
        declared = re.findall(r"__(?:device|constant)__[^;(={\[]*?(\w+)\s*[;=\[]", source)
        shared = {
            symbol: variable
            for symbol, variable in zip(variable_symbols, variables)
            if variable.split("::")[-1] in declared
        }
        table = "".join(f"{{(void*)&{each}, sizeof {each}}}, " for each in shared.values())
        # The parameters tell overloads apart.
        parameters = _run("c++filt", symbol).strip().partition(name)[2]
        pointer = (
            f"void (*){parameters}" if parameters and "<" not in name else f"decltype(&{name})"
        )
        unit = _UNIT.format(
            source=source,
            name=name,
            pointer=pointer.replace("(anonymous namespace)::", ""),
            variables=table,
        )
        library = self._folder / f"{hashlib.sha256(self._shim + unit.encode()).hexdigest()}.so"
        if not library.exists():
            self._folder.mkdir(exist_ok=True)
            partial = library.with_suffix(f".{os.getpid()}")
            self._compile(unit, partial)
            partial.rename(library)
        return library, list(shared)

    def _compile(self, unit, library):
        to_ir = [
            "-include",
            _SHIM / "device.hpp",
            "-S",
            "-emit-llvm",
            "-Xclang",
            "-disable-llvm-passes",
        ]
        ir = _run(self._compiler, *_LANGUAGE, *_FLAGS, *to_ir, "-", "-o", "-", text=unit)
        link = ["-shared", "-nostdlib", "-fuse-ld=lld", "-T", _SHIM / "shared.ld", "-o", library]
        _run(self._compiler, "-x", "ir", *_FLAGS, *link, "-", text=_check_copies(ir))

    @functools.cached_property
    def _shim(self):
        files = [*sorted(_SHIM.iterdir()), Path(__file__)]
        return b"".join(path.read_bytes() for path in files)

    @functools.cached_property
    def _built_ins(self):
        """Their sources. Those that differ only in line markers count as one."""
        sources = (
            self._preprocess(op.parent, {}, []) for op in sorted(_KERNELS.glob("*/*/op.toml"))
        )
        return list({re.sub(r"(?m)^# .*\n", "", source): source for source in sources}.values())

    def _find_source(self, name):
        *namespaces, function = name.partition("<")[0].split("::")
        declaration = re.compile(rf"\b__global__\b[^;{{]*\b{function}\s*\(")

        def defines_it(source):
            is_in_scope = all(f"namespace {namespace} {{" in source for namespace in namespaces)
            return is_in_scope and declaration.search(source)

        for op in reversed(self._registered):
            if op[0].exists() and defines_it(source := self._preprocess(*op)):
                return source
        sources = list(filter(defines_it, self._built_ins))
        if len(sources) != 1:
            reason = f"{len(sources)} built-in ops define {name}; give the test driver its source"
            raise DriverError(Result.UNKNOWN, reason)
        return sources[0]

    def _preprocess(self, path, defines, include_dirs):
        files = [path]
        if path.is_dir():
            op = tomllib.loads((path / "op.toml").read_text())
            files = [path / name for name in op["sources"] if name.endswith(".cu")]
            include_dirs = [*include_dirs, *(path / name for name in op.get("includes", []))]
            defines = {**op.get("defines", {}), **defines}
        return _run(
            *(self._compiler, *_LANGUAGE, "-E", "-", "-D__CUDACC__"),
            *(f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in defines.items()),
            *(f"-I{folder}" for folder in [*include_dirs, _KERNELS / "include"]),
            text="".join(f'#include "{file}"\n' for file in files),
        )
