"""Commands whose inputs, outputs or grammar are easy to misread."""

import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import toolchains
from support.node import COMMAND

SHOWN = '#define Q(x) #x\n#define S(x) Q(x)\nconst char* value = "<" S(N) ">";\n'

CONDA = """-pthread -B {folder}/compiler_compat -Wl,--sysroot=/ -march=nocona -mtune=haswell -pipe
    -ftree-vectorize -fPIC -fstack-protector-strong -fno-plt -O2 -ffunction-sections
    -isystem {folder} -fvisibility-inlines-hidden -fmessage-length=0
    -fdebug-prefix-map={folder}=/usr/local/src"""
FEDORA = """-fexceptions -grecord-gcc-switches -Wp,-U_FORTIFY_SOURCE,-D_FORTIFY_SOURCE=2 -O2 -m64
    -fasynchronous-unwind-tables -fstack-clash-protection -fcf-protection -fno-omit-frame-pointer"""
MESON = """-fdiagnostics-color=always -D_FILE_OFFSET_BITS=64 -Wall -Winvalid-pch -std=c++17 -O0 -g
    -fvisibility=hidden -MD -MQ a.o -MF a.o.d -o a.o -fopenmp -ffast-math -Wa,--noexecstack"""
TORCH = r"""--generate-dependencies-with-compile --dependency-output a.o.d -O3 -std=c++17 -lineinfo
    -U__CUDA_NO_HALF_OPERATORS__ --expt-relaxed-constexpr --expt-extended-lambda --use_fast_math
    --compiler-options "'-fPIC'" '-DPYBIND11_STDLIB="_libstdcpp"' --ptxas-options=-v --threads 4
    -Xptxas --register-usage-level=10,-O3 -Xfatbin -compress-all -maxrregcount=50 -x c++
    -gencode arch=compute_80,code=sm_80 -Xcudafe --diag_suppress=177,--diag_suppress=20012"""
CMAKE = """-forward-unknown-to-host-compiler --options-file includes.rsp -Wall -fPIC -pthread
    --generate-code=arch=compute_80,code=[compute_80,sm_80] -Xcompiler=-fvisibility=hidden
    -isystem={folder} -MD -MT a.o -MF a.o.d -Werror cross-execution-space-call"""


@pytest.mark.parametrize(
    "compiler, flags",
    [("g++", it) for it in (sysconfig.get_config_var("CFLAGS"), CONDA, FEDORA, MESON)]
    + [("nvcc", TORCH), ("nvcc", CMAKE)],
    ids=["python", "conda", "fedora", "meson", "torch", "cmake"],
)
def test_the_flags_of_real_builds_are_cached(builder, compiler, flags):
    builder.write("a.cpp", SHOWN)
    builder.write("compiler_compat/README", "")
    builder.write("includes.rsp", f'-I"{builder.folder}/in c" -isystem "{builder.folder}"\n')
    program = toolchains.nvcc() if compiler == "nvcc" else compiler
    for _ in range(2):
        builder.cc(program, *shlex.split(flags.format(folder=builder.folder)), "-c", "a.cpp")
    assert builder.counts() == (1, 1)


@pytest.mark.parametrize(
    "compiler, text",
    [("gcc", it) for it in (r"-DN='a\'b\''", r'"-DN=\"a\\n\""', r"-DN=a\ b", "-D\nN=1")]
    + [("nvcc", it) for it in ("-DN='7'", '-DN="a b"', r"-DN=\"s\"", "-DM=1,N=2")],
)
def test_each_compiler_has_its_own_quoting(builder, compiler, text):
    builder.write("a.cpp", SHOWN)
    builder.write("flags", text)
    ways = [(["gcc", "@flags"], {})]
    if compiler == "nvcc":
        nvcc = toolchains.nvcc()
        ways = [([nvcc, "-optf", "flags"], {}), ([nvcc], {"NVCC_APPEND_FLAGS": text})]
    for command, variables in ways:
        results = []
        for run in (builder.run, builder.cc):
            builder.write("a.o", "")
            status = run(*command, "-c", "a.cpp", status=None, **variables).returncode
            results.append((status, builder.read("a.o")))
        assert results[0] == results[1]


@pytest.mark.parametrize(
    "flags, source, file, text",
    [
        ("", 'asm(".incbin \\"data\\"");', "data", "<{}>"),
        ("--sysroot=root", "#include <n.h>\n" + SHOWN, "root/usr/include/n.h", "#define N {}"),
        ("-Btools", "#include <n.h>\n" + SHOWN, "tools/include/n.h", "#define N {}"),
        ("-iquote inc -include n.h", SHOWN, "inc/n.h", "#define N {}"),
    ],
    ids=["incbin", "sysroot", "B", "forced"],
)
def test_a_relative_path_starts_at_each_callers_folder(builder, flags, source, file, text):
    path = builder.write("a.c", source)
    for name in ("first", "second"):
        builder.write(f"{name}/{file}", text.format(name))
        builder.cc("gcc", *flags.split(), "-c", path, cwd=builder.folder / name)
        assert f"<{name}>".encode() in builder.read(f"{name}/a.o")


def test_the_callers_stdin_is_read(builder):
    builder.write("a.c", '#include "/dev/stdin"\n' + SHOWN)
    builder.run("sh", "-c", 'echo "#define N 1" | "$0" cc gcc -c a.c', COMMAND)
    assert b"<1>" in builder.read("a.o")


def test_meson_with_a_precompiled_header(builder):
    build = "project('p', 'c')\nexecutable('p', 'main.c', c_pch: 'pch/all.h')\n"
    builder.write("meson.build", build)
    builder.write("main.c", "int main(void) { return N; }\n")
    builder.write("pch/all.h", '#include "n.h"\n')
    builder.write("pch/n.h", "")
    builder.under_run(Path(sys.executable).with_name("meson"), "setup", "build")
    for number in (3, 4):
        builder.write("pch/n.h", f"#define N {number}\n")
        builder.under_run("ninja", "-C", "build")
        builder.run("build/p", status=number)


@pytest.mark.parametrize("first_line", ["#include <n.h>", "#define NAME <n.h>\n#include NAME"])
def test_a_precompiled_header_that_comes_and_goes(builder, first_line):
    builder.write("a.c", f"{first_line}\n{SHOWN}")
    (builder.folder / "build").mkdir()
    for number, is_precompiled in [(1, False), (2, True), (3, True), (4, False)]:
        builder.write("inc/n.h", f"#define N {number}\n")
        (builder.folder / "build/n.h.gch").unlink(missing_ok=True)
        if is_precompiled:
            builder.run("gcc", "inc/n.h", "-o", "build/n.h.gch")
            builder.write("inc/n.h", "#define N 1\n")
        builder.cc("gcc", "-Ibuild", "-Iinc", "-c", "a.c")
        assert f"<{number}>".encode() in builder.read("a.o")


def test_a_home_folders_name_reaches_no_shell(builder):
    home = {"XDG_DATA_HOME": builder.folder / "o'b $(touch x)".replace(" ", "&")}
    builder.under_run("sh", "-c", 'eval "$CC --version"', CC=shutil.which("gcc"), **home)
