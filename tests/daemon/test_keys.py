"""Whatever can change the output misses, and whatever cannot hits."""

import os
import platform
import shutil
import sys

import pytest


def rewrite_unnoticeably(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def explanation(kiln, *arguments, **variables):
    return kiln.node.opkiln("explain", *arguments, status=1, **variables).stdout


def test_a_deep_header_with_size_and_mtime_kept_and_then_its_shadow(kiln, compiler):
    op = kiln.op("N", head="#include <a.h>", compiler=compiler, more='includes = ["one", "two"]')
    kiln.node.write("op/two/a.h", "#include <sub/util.h>")
    deep = kiln.node.write("op/two/sub/util.h", "#define N 1")
    assert kiln.value(op) == 1
    rewrite_unnoticeably(deep, "#define N 2")
    assert "header sub/util.h changed" in explanation(kiln, op)
    assert kiln.value(op) == 2
    shadow = kiln.node.write("op/one/sub/util.h", "#define N 3")
    assert kiln.value(op) == 3
    shutil.rmtree(shadow.parents[1])
    assert (kiln.value(op), kiln.compiles()) == (2, 3)


def test_a_new_header_that_shadows_the_systems(kiln):
    op = kiln.op("EDOM", head="#include <errno.h>", more='includes = ["inc"]')
    assert kiln.value(op) == 33
    kiln.node.write("op/inc/errno.h", "#define EDOM 1")
    assert kiln.value(op) == 1


def test_has_include_computed_includes_and_include_next(kiln, compiler):
    head = """
        #if __has_include("extra.h")
        #define EXTRA 100
        #else
        #define EXTRA 0
        #endif
        #define QUOTE(x) #x
        #include QUOTE(n.h)
    """
    op = kiln.op("EXTRA + N", head=head, compiler=compiler, more='includes = ["a", "b", "c"]')
    kiln.node.write("op/c/n.h", "#define N 1")
    assert kiln.value(op) == 1
    kiln.node.write("op/extra.h", "")
    assert kiln.value(op) == 101
    kiln.node.write("op/a/n.h", "#include_next <n.h>")
    assert kiln.value(op) == 101
    kiln.node.write("op/b/n.h", "#define N 2")
    assert kiln.value(op) == 102
    kiln.node.write("op/n.h", "#define N 3")
    assert kiln.value(op) == 103


def test_forced_includes_and_response_files(kiln, compiler):
    op = kiln.op("N + M", compiler=compiler)
    kiln.node.write("first.h", '#include "second.h"')
    for number in (1, 2):
        kiln.node.write("second.h", f"#define N {number}")
        for tens in (10, 20):
            kiln.node.write("flags.txt", f"-include first.h '-DM=(0 + {tens})'")
            assert kiln.value(op, flags=["@flags.txt"]) == number + tens


@pytest.mark.parametrize("edit", ["echo '#define N 2' > inc/n.h", "echo '#define N 2' > n.h"])
def test_a_header_edited_or_shadowed_during_the_compile(kiln, watched, edit):
    op = kiln.op("N", head='#include "n.h"', compiler="system", more='includes = ["inc"]')
    kiln.node.write("op/inc/n.h", "#define N 1")
    watched.does("after", edit)
    assert kiln.value(op) == 1
    watched.does("after", "")
    assert kiln.value(op) == 2


def test_a_source_edited_before_the_compiler_reads_it(kiln, watched):
    op = kiln.op("1", compiler="system")
    watched.does("before", "sed -i s/1/2/ op.cpp")
    assert kiln.value(op) == 1
    watched.does("before", "")
    assert kiln.value(op) == 2
    assert (kiln.value(kiln.op("1", compiler="system")), kiln.compiles()) == (1, 2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_real_compiler_changes_under_a_running_daemon(kiln, wrapped):
    op = kiln.op(
        "IS_CLANG",
        head="#ifdef __clang__\n#define IS_CLANG 1\n#else\n#define IS_CLANG 0\n#endif",
        compiler="system",
    )
    link = kiln.node.folder / "real++"
    wrapper = kiln.node.write("wrapper", f'#!/bin/sh\nexec "$(readlink {link})" "$@"\n')
    wrapper.chmod(0o755)
    kiln.node.env["CXX"] = str(wrapper if wrapped else link)
    link.symlink_to(shutil.which("g++"))
    assert kiln.value(op) == 0
    link.unlink()
    link.symlink_to(shutil.which("clang++-19"))
    assert ", was gcc " in explanation(kiln, op)
    assert kiln.value(op) == 1


def test_a_flag_that_a_wrapper_adds(kiln):
    op = kiln.op("N", compiler="system")
    wrapper = kiln.node.write("wrapper", '#!/bin/sh\nexec g++ -DN=$WRAPPED_N "$@"\n')
    wrapper.chmod(0o755)
    assert [kiln.value(op, {"CXX": wrapper, "WRAPPED_N": n}) for n in (1, 2, 1)] == [1, 2, 1]
    assert kiln.compiles() == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates x86-64 CPUs")
def test_native_means_the_clients_cpu(kiln, compiler):
    head = "#ifdef __AVX2__\n#define WIDTH 8\n#else\n#define WIDTH 4\n#endif"
    op = kiln.op("WIDTH", head=head, compiler=compiler, more='flags = ["-march=native"]')
    code = f"import opkiln; print(opkiln.load_op({str(op)!r}).value())"
    for cpu, width in (("Haswell", 8), ("Nehalem", 4)):
        assert (
            int(
                kiln.node.run(
                    "qemu-x86_64",
                    "-cpu",
                    cpu,
                    sys.executable,
                    "-S",
                    "-c",
                    code,
                    PYTHONPATH=os.pathsep.join(sys.path),
                ).stdout
            )
            == width
        )


@pytest.mark.parametrize("name", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_include_variables_count_by_what_they_lead_to(kiln, compiler, name):
    op = kiln.op("N", head="#include <n.h>", compiler=compiler)
    folders = [
        kiln.node.write(f"{at}/n.h", f"#define N {n}").parent for at, n in enumerate((1, 2, 1))
    ]
    assert [kiln.value(op, {name: folder}) for folder in folders] == [1, 2, 1]
    assert kiln.compiles() == 2


def test_the_other_variables_that_compilers_read(kiln):
    op = kiln.op("1", compiler="system")
    kiln.load(op)
    for name in ("LIBRARY_PATH", "LD_RUN_PATH", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS"):
        assert "variables of gcc" in explanation(kiln, op, **{name: "/elsewhere"})
    kiln.node.opkiln(
        "explain", op, LANG="de_DE.UTF-8", USER="other", SLURM_JOB_ID=7, TMPDIR="/var/tmp"
    )


def test_built_ins_ignore_compiler_variables(kiln):
    kiln.load("cpu_adam")
    kiln.load("cpu_adam", {"CXX": "false", "CXXFLAGS": "-march=i386", "CPATH": "/elsewhere"})
    assert kiln.compiles() == 1


@pytest.mark.parametrize(
    ("expression", "defines"), [("sizeof __TIME__", {}), ("sizeof WHEN", {"WHEN": "__DATE__"})]
)
def test_the_time_of_the_compile_is_never_cached(kiln, capfd, expression, defines):
    op = kiln.op(expression)
    kiln.load(op, defines=defines)
    kiln.load(op, defines=defines)
    assert kiln.compiles() == 2
    assert "is not cached, because" in capfd.readouterr().err


@pytest.mark.parametrize("user", ["op.cpp", "here.h"])
def test_file_macro_holds_each_folders_own_path(kiln, compiler, user):
    size = "sizeof __FILE__" if user == "op.cpp" else "sizeof here"
    for name in ("op", "another op", "another op"):
        kiln.node.write(f"{name}/here.h", "const char here[] = __FILE__;" * (user == "here.h"))
        op = kiln.op(size, name, head='#include "here.h"', compiler=compiler)
        assert kiln.value(op) == len(str(op / user)) + 1
    assert kiln.compiles() == 2


def test_another_folder_a_touch_and_an_unread_header_all_hit(kiln, compiler):
    head = '#include "n.h"\n#if 0\n#include "unread.h"\n#endif\n// Built at __TIME__.'
    op = kiln.op("N + 1", head=head, compiler=compiler)
    include = kiln.node.write("inc/n.h", "#define N 100").parent
    (op / "unread.h").write_text("1")
    assert kiln.value(op, include_dirs=[include]) == 101
    (op / "op.cpp").touch()
    (op / "unread.h").write_text("2")
    elsewhere = kiln.node.folder / "deep/down"
    shutil.copytree(op, elsewhere / "renamed")
    shutil.move(include, elsewhere / "renamed/headers")
    kiln.load(
        elsewhere / "renamed",
        {"HOME": "/other", "USER": "other"},
        include_dirs=["renamed/headers"],
        cwd=elsewhere,
    )
    stats = kiln.node.stats()
    assert (stats["compiles"], stats["local_hits"]) == (1, 1)


def test_explain_names_what_differs(kiln):
    op = kiln.op("N")
    assert "miss: op for " in explanation(kiln, op)
    kiln.load(op, defines={"N": 4})
    assert kiln.node.opkiln("explain", op, "--define", "N=4").stdout.startswith("hit: op")
    assert "defines -DN=5, was -DN=4" in explanation(kiln, op, "--define", "N=5")
    assert "flags -O3, was none" in explanation(kiln, op, "--define", "N=4", "--flag=-O3")
    assert "x86-64, was " in explanation(kiln, op, "--define", "N=4", OPKILN_CPU="x86-64")
    kiln.op("N + 1")
    assert "source op.cpp changed" in explanation(kiln, op, "--define", "N=4")
    assert kiln.compiles() == 1


def test_a_built_in_takes_a_lower_target_that_is_there(kiln):
    kiln.node.opkiln("prewarm", "cpu_adam", "--cpu", "x86-64,x86-64-v2,armv8-a")
    kiln.load("cpu_adam")
    assert kiln.compiles() == 3
    kiln.node.opkiln("prewarm", "cpu_adam", "--cpu", "x86-64-v3", "--check", status=1)


def test_a_precompiled_header_of_the_users_cannot_leave_a_stale_build(kiln):
    op = kiln.op("N", head='#include "n.h"', compiler="system")
    (op / "n.h").write_text("#define N 1")
    (op / "n.h.gch").mkdir()
    kiln.load(op)
    kiln.load(op)
    assert kiln.compiles() == 2


@pytest.mark.parametrize(
    "flags", [["-include", "../pre/pre.h"], ["--include=../pre/pre.h"], ["-Wp,-include,pre.h"]]
)
def test_a_forced_include_of_another_checkout_reads_its_own_headers(kiln, flags):
    for number in (1, 2):
        op = kiln.op("N", f"checkout{number}/op", compiler="system")
        for folder in ("op", "pre"):
            kiln.node.write(f"checkout{number}/{folder}/pre.h", '#include "n.h"')
            kiln.node.write(f"checkout{number}/{folder}/n.h", f"#define N {number}")
        assert kiln.value(op, cwd=op, flags=flags) == number


def test_the_time_in_a_users_system_header_is_never_cached(kiln):
    op = kiln.op("sizeof WHEN", head="#include <when.h>")
    kiln.node.write("inc/when.h", "#define WHEN __TIME__")
    for _ in range(2):
        kiln.load(op, flags=["-isystem", "inc"])
    assert kiln.compiles() == 2
