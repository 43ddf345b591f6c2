"""load_op as Python sees it, and what it does to the process."""

import gc
import os
import signal
import subprocess
from pathlib import Path

import opkiln
import pytest
from support.node import wait_until

PACKAGE = Path(opkiln.__file__).parent


def returning(value):
    return f'extern "C" int value() {{ return {value}; }}'


def test_import_is_light_and_starts_nothing(node):
    node.python("""
        import os, sys
        before = set(sys.modules)
        import opkiln
        ours = {"opkiln", "opkiln._handles", "opkiln._native", "opkiln._tracing"}
        assert set(sys.modules) - before <= {"__future__", "_weakref", *ours}
        assert len(os.listdir("/proc/self/task")) == 1
        assert "libcuda" not in open("/proc/self/maps").read()
        assert issubclass(opkiln.Error, RuntimeError)
    """)
    assert not node.store.exists()


@pytest.mark.parametrize(
    ("file", "prefix"), [("_native.abi3.so", "PyInit__native"), ("lib/libopkiln.so", "opkiln_")]
)
def test_libraries_keep_to_themselves(file, prefix):
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", PACKAGE / file], text=True)
    assert exported
    assert all(symbol.startswith(prefix) for symbol in exported.split())
    dynamic = subprocess.check_output(["readelf", "-d", PACKAGE / file], text=True)
    needed = [line.split("[")[1] for line in dynamic.splitlines() if "(NEEDED)" in line]
    assert all(name.startswith(("libc.", "libm.", "libgcc_s.", "ld-linux")) for name in needed)


def test_an_edit_gives_new_code_and_old_handles_keep_theirs(tmp_path):
    path, handles = tmp_path / "edited.cpp", []
    for value in range(4):
        path.write_text(returning(value))
        handles.append(opkiln.load_op(path))
    assert [handle.value() for handle in handles] == [0, 1, 2, 3]


def test_a_function_outlives_its_op():
    value = opkiln.load_op("inline.cpp", source=returning(7)).value
    gc.collect()
    assert value() == 7


def test_loads_leak_no_descriptor_and_no_mapping():
    def held():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(
            "/inline.cpp."
        )

    opkiln.load_op("inline.cpp", source=returning(8))
    before = held()
    for _ in range(20):
        assert opkiln.load_op("inline.cpp", source=returning(8)).value() == 8
    assert held() == before
    opkiln.load_op("inline.cpp", source=returning(9))
    assert held()[0] == before[0]


def test_defines_include_dirs_and_flags(tmp_path):
    (tmp_path / "base.h").write_text("#define BASE 1000")
    op = opkiln.load_op(
        "options.cpp",
        source='#include "base.h"\n'
        + returning("BASE + N + ON + OFF + BARE + TEXT + FLAG + 2 * HALF"),
        defines={"N": 100, "ON": True, "OFF": False, "BARE": None, "TEXT": "(4 * 5)", "HALF": 1.5},
        include_dirs=[tmp_path],
        flags=("-DFLAG=50",),
    )
    assert op.value() == 1175


def test_a_path_object_is_never_a_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cpu_adam").mkdir()
    Path("cpu_adam/op.toml").write_text('sources = ["mine.cpp"]')
    Path("cpu_adam/mine.cpp").write_text(returning(3))
    assert opkiln.load_op(Path("./cpu_adam")).value() == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"op": 3}, TypeError, "op must be a string or a path"),
        ({"op": "a\0.cpp"}, ValueError, "op must not contain a null"),
        ({"source": b"int x;"}, TypeError, "source must be a string"),
        ({"flags": "-O3 -g"}, TypeError, r"flags must be a list, such as \['-O3', '-g'\]"),
        ({"flags": [3]}, TypeError, "each of flags must be a string"),
        ({"include_dirs": Path("inc")}, TypeError, "include_dirs must be a list"),
        ({"defines": ["N=4"]}, TypeError, "defines must be a dict"),
        ({"defines": {"N": [4]}}, TypeError, "define N"),
    ],
)
def test_wrong_options(arguments, error, message):
    with pytest.raises(error, match=message):
        opkiln.load_op(**{"op": "a.cpp", **arguments})


def test_cpp_exceptions_become_errors():
    source = """
        #include <opkiln/op.h>
        #include <stdexcept>
        extern "C" void direct() { throw std::out_of_range("too far"); }
        extern "C" void in_task(const opkiln::Context& context) {
          context.parallel_for(100, [](long task, int) {
            if (task == 50) throw std::out_of_range("too far");
          });
        }
    """
    op = opkiln.load_op("throwing.cpp", source=source)
    for function in (op.direct, op.in_task):
        with pytest.raises(opkiln.Error, match=f"{function.__name__}.*too far"):
            function()


def test_threads_run_and_ctrl_c_works_during_a_compile(node):
    compiler = node.write(
        "slow-c++", f'#!/bin/sh\ntouch "{node.folder}/compiling"\nexec sleep 60\n'
    )
    compiler.chmod(0o755)
    node.write("slow/op.toml", 'sources = ["slow.cpp"]\ncompiler = "system"')
    node.write("slow/slow.cpp", returning(1))
    code = """
        import opkiln, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=lambda: print(input(), flush=True)).start()
        try:
            opkiln.load_op("./slow")
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = node.start_python(code, CXX=compiler)
    wait_until((node.folder / "compiling").exists)
    print("echo", file=process.stdin, flush=True)
    assert process.stdout.readline() == "echo\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[0] == "interrupted\n"
