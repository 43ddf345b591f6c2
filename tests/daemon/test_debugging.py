"""What debuggers, profilers and people get to see of a load."""

import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("limit", ["5G", "100"], ids=["from a file", "from memory"])
def test_gdb_shows_the_line_that_crashed(kiln, compiler, limit):
    op = kiln.op("*(volatile int*)8", compiler=compiler)
    code = "import opkiln; opkiln.load_op('.', flags=['-g']).value()"
    gdb = ["gdb", "-batch", "-nx", "-ex", "run", "--args", sys.executable, "-c", code]
    shown = kiln.node.run(*gdb, cwd=op, DEBUGINFOD_URLS="", OPKILN_MAX_SIZE=limit).stdout
    assert "op.cpp:2" in shown and 'extern "C" int value()' in shown


def test_an_op_is_mapped_from_a_file_with_its_symbols_and_outlives_it(kiln):
    op = kiln.load(kiln.op("41872", "profiled"))
    lines = Path("/proc/self/maps").read_text("utf-8").splitlines()
    (path,) = {line.split(maxsplit=5)[5] for line in lines if "/profiled." in line}
    assert " value" in kiln.node.run("nm", path).stdout
    kiln.node.opkiln("gc", OPKILN_MAX_SIZE=1)
    assert (Path(path).exists(), op.value()) == (False, 41872)


def test_verbose_shows_lookups_verdicts_and_commands(kiln, capfd):
    op = kiln.op("N", head='#include "n.h"', compiler="system")
    said = []
    for number in (1, 2, 2):
        (op / "n.h").write_text(f"#define N {number}")
        kiln.load(op, {"OPKILN_VERBOSE": 1, "CXX": "g++"})
        said.append(capfd.readouterr().err)
    assert ": miss for key" in said[0] and "g++ -pass-exit-codes -std=c++17" in said[0]
    assert "does not serve: header n.h changed" in said[1]
    assert ": hit for key" in said[2] and "running" not in said[2]


def test_warnings_are_shown_by_the_compile_and_by_a_verbose_hit(kiln, compiler, capfd):
    op = kiln.op("1", head="#warning mind this", compiler=compiler)
    shown = []
    for verbose in (0, 0, 1):
        kiln.load(op, {"OPKILN_VERBOSE": verbose})
        shown.append("op.cpp:1:2: warning: " in capfd.readouterr().err)
    assert (shown, kiln.compiles()) == ([True, False, True], 1)
