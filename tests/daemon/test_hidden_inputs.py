"""Inputs that no #include names, or that a compiler does not report."""

import mmap
import os
import shutil
import time

import pytest

FROM_ASSEMBLER = 'int number() { int n; asm("mov $K, %0" : "=r"(n)); return n; }'


@pytest.mark.parametrize(
    "flags", [["-MMD"], ["-MM"], ["-Wp,-MMD,mine.d"], ["-MD", "-MF", "mine.d"]]
)
def test_the_users_depfile_flags_do_not_replace_ours(kiln, compiler, flags):
    op = kiln.op("N", head="#include <n.h>", compiler=compiler)
    depfile = kiln.node.folder / "mine.d"
    for number in (1, 2, 2):
        header = kiln.node.write("system/n.h", f"#define N {number}")
        depfile.unlink(missing_ok=True)
        assert kiln.value(op, flags=[*flags, "-isystem", "system"]) == number
        assert "mine.d" not in "".join(flags) or str(header) in depfile.read_text()
    assert kiln.compiles() == 2


@pytest.mark.parametrize(("cxx", "compiles"), [("g++", 2), ("clang++-19", 3)])
def test_what_the_assembler_reads_is_tracked_or_else_not_cached(kiln, cxx, compiles):
    kiln.node.write("system/embed.h", '#define EMBED(file) asm(".include \\"" file "\\"");')
    head = f'#include <embed.h>\nEMBED("k.s")\n{FROM_ASSEMBLER}'
    op = kiln.op("number()", head=head, compiler="system")
    for number in (1, 2, 2):
        (op / "k.s").write_text(f".set K, {number}\n")
        assert kiln.value(op, {"CXX": cxx}, flags=["-isystem", "system"]) == number
    assert kiln.compiles() == compiles


def test_an_assembler_that_appears_on_the_path(kiln):
    op = kiln.op(
        "number()",
        head=f'asm(".ifndef K\\n.set K, 1\\n.endif");\n{FROM_ASSEMBLER}',
        compiler="system",
    )
    path = {"PATH": f"{kiln.node.folder}/bin:{os.environ['PATH']}", "CXX": "g++"}
    assert kiln.value(op, path) == 1
    kiln.node.write("bin/as", f'#!/bin/sh\nexec {shutil.which("as")} --defsym K=2 "$@"').chmod(
        0o755
    )
    assert kiln.value(op, path) == 2


def test_a_header_that_pragma_once_took_for_its_twin(kiln):
    op = kiln.op("N", head='#include "a/n.h"\n#include "b/n.h"', compiler="system")
    for folder in "ab":
        header = kiln.node.write(f"op/{folder}/n.h", "#pragma once\n#undef N\n#define N 1\n")
        os.utime(header, (1e9, 1e9))
    assert kiln.value(op) == 1
    header.write_text(header.read_text().replace("1", "2"))
    assert kiln.value(op) == 2


def test_a_header_that_is_written_through_an_open_mapping(kiln):
    op = kiln.op("N", head='#include "n.h"')
    header = kiln.node.write("op/n.h", "#define N 0\n")
    with open(header, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for digit in "12":
            memory[10] = ord(digit)
            time.sleep(0.15)  # Or its stamp would be too young to be relied on.
            assert kiln.value(op) == int(digit)


@pytest.mark.parametrize("test", ["HAS(<extra.h>)", "HAS(NAME)", "QUOTED(extra.h)", "HAS_EXTRA"])
def test_has_include_behind_macros(kiln, compiler, test):
    kiln.node.write(
        "inc/has.h",
        """
        #define ASK __has_include
        #define HAS(header) ASK(header)
        #define QUOTED(header) HAS(#header)
        #define NAME <extra.h>
        #define HAS_EXTRA HAS(NAME)
        """,
    )
    op = kiln.op(f"\n#if {test}\n2\n#else\n1\n#endif\n", head="#include <has.h>", compiler=compiler)
    values = [kiln.value(op, include_dirs=["inc"]) for _ in range(2)]
    extra = kiln.node.write("inc/extra.h", "")
    values += [kiln.value(op, include_dirs=["inc"]) for _ in range(2)]
    extra.unlink()
    assert ([*values, kiln.value(op, include_dirs=["inc"])], kiln.compiles()) == (
        [1, 1, 2, 2, 1],
        2,
    )


def test_an_option_that_cannot_be_accounted_for_is_obeyed_and_not_cached(kiln, capfd):
    op = kiln.op("1", head="#ifdef __cplusplus\n#endif")
    for _ in range(2):
        assert kiln.value(op, flags=["-iprefix", "/nowhere"]) == 1
    assert kiln.compiles() == 2
    assert "cannot tell what the option -iprefix reads" in capfd.readouterr().err


def test_ccache_is_asked_once_and_the_compiler_behind_it_still_counts(kiln):
    head = "#ifndef __clang__\n#define __clang__ 0\n#endif"
    op = kiln.op("__clang__", head=head, compiler="system")
    link, log = kiln.node.folder / "bin/real++", kiln.node.folder / "ccache.log"
    link.parent.mkdir()
    link.symlink_to(shutil.which("g++"))
    variables = {"CXX": "ccache real++", "PATH": f"{link.parent}:{os.environ['PATH']}"}
    variables |= {"CCACHE_DIR": kiln.node.folder / "ccache", "CCACHE_LOGFILE": log}
    assert kiln.value(op, variables) == 0
    log.unlink()
    assert (kiln.value(op, variables), log.exists()) == (0, False)
    link.unlink()
    link.symlink_to(shutil.which("clang++-19"))
    assert kiln.value(op, variables) == 1
