"""`opkiln cc` against the bare compiler."""

import signal
import time
from pathlib import Path

import pytest
from support.compilers import WatchedCompiler
from support.node import COMMAND, wait_until

SOURCE = """
    #include <stdio.h>
    #include "number.h"
    int main(void) { int unused; printf("%s %d", __FILE__, NUMBER); return 0; }
"""


@pytest.fixture(autouse=True)
def sources(builder):
    for name in ("main.c", "main.cpp"):
        builder.write(name, SOURCE)
    builder.write("my include/number.h", "#define NUMBER 1\n")


def result_of(builder, name="main.o", **options):
    builder.run("gcc", name, "-o", "main", **options)
    return builder.run("./main", **options).stdout


@pytest.mark.parametrize(
    "command",
    [
        "gcc -g -O2 -MD -MP -c main.c",
        "g++ -MMD -MF main.d -MT one -MQ t$wo -c main.c -o main.o",
        "g++ -x c++ -std=c++20 -g -MD -c ./main.cpp -omain.o",
        "clang-19 -g -MD -c main.c",
        "clang++-19 -MMD -c main.cpp",
    ],
)
def test_a_miss_and_a_hit_give_all_that_the_compiler_gives(builder, command):
    words = [*command.split(), "-Wall", "-I", "my include"]

    def everything(process):
        files = [builder.folder / name for name in ("main.o", "main.d")]
        artifact, depfile = (file.read_bytes() for file in files)
        modes = [file.stat().st_mode for file in files]
        for file in files:
            file.unlink()
        # Clang breaks its lines elsewhere.
        rule = depfile.replace(b"\\\n", b"").split() if "clang" in command else depfile
        return artifact, rule, modes, process.stdout, process.stderr

    own = everything(builder.run(*words))
    assert "unused" in own[-1]
    assert everything(builder.cc(*words)) == own
    assert everything(builder.cc(*words)) == own
    assert builder.counts() == (1, 1)


def test_an_edited_or_shadowed_header_is_compiled_again(builder):
    command = ["gcc", "-Ifirst", "-Imy include", "-c", "main.c"]
    for name, number in [("my include", 1), ("my include", 2), ("first", 3), (".", 4)]:
        builder.write(f"{name}/number.h", f"#define NUMBER {number}\n")
        builder.cc(*command)
        assert result_of(builder) == f"main.c {number}"
    builder.cc(*command, "-DNUMBER=4")
    builder.cc(*command, C_INCLUDE_PATH="elsewhere")
    assert builder.counts() == (6, 0)


def test_sources_that_stay_in_place_keep_their_own_paths(builder):
    for name in ("one", "two"):
        builder.write(f"{name}/PKG-INFO", "Metadata-Version: 2.1\nName: sample\n")
        source = builder.write(f"{name}/main.c", SOURCE)
        builder.write(f"{name}/number.h", "#define NUMBER 1\n")
        builder.cc("gcc", "-c", source)
        assert result_of(builder) == f"{source} 1"
        builder.cc("gcc", "-c", "main.c", cwd=source.parent)
    assert builder.counts() == (3, 1)


def test_a_package_hits_from_any_folder_and_its_messages_name_the_new_one(builder):
    for name in ("pip-install-1/a", "uv/sdists-v9/pypi/sample/1/x/src"):
        builder.write(f"{name}/PKG-INFO", "Metadata-Version: 2.1\nName: sample\n")
        source = builder.write(f"{name}/csrc/main.c", SOURCE)
        header = builder.write(f"{name}-venv/include/number.h", "#define NUMBER 1\n")
        command = ["gcc", "-g", "-Wall", "-MMD", f"-I{header.parent}", "-c", source, "-o", "x.o"]
        said = builder.cc(*command, cwd=source.parents[1]).stderr
        assert f"{source}:4:" in said
        depfile = builder.read(f"{name}/x.d").decode().replace("\\", "").split()
        assert depfile == ["x.o:", str(source), str(header)]
        assert result_of(builder, f"{name}/x.o") == "./csrc/main.c 1"
    assert builder.counts() == (1, 1)
    assert "sample" in builder.opkiln("ls").stdout


def test_a_failure_has_the_compilers_words_and_status(builder):
    command = ["gcc", "-c", "main.c"]
    own, ours = builder.run(*command, status=1), builder.cc(*command, status=1)
    assert (ours.stdout, ours.stderr) == (own.stdout, own.stderr)
    assert not (builder.folder / "main.o").exists()
    for command in (["gcc", "-c", "absent.c"], ["gcc", "-c", "main.c", "-fno-such"], ["gcc"]):
        assert builder.cc(*command, status=1).stderr == builder.run(*command, status=1).stderr
    assert "no-such-cc" in builder.cc("no-such-cc", "-c", "main.c", status=127).stderr


@pytest.mark.extended
@pytest.mark.unsanitized
def test_a_jobs_limit_on_memory_binds_its_own_compiles_only(builder):
    source = "template <int A, int B> struct S { S<A - 1, 2 * B> a; S<A - 1, 2 * B + 1> b; };\n"
    builder.write("large.cpp", source + "template <int B> struct S<0, B> {};\nS<15, 1> s;\n")
    builder.write("small.c", "int n;\n")
    builder.cc("gcc", "-c", "small.c")  # This starts a daemon that has no limit.
    limited, command = ["prlimit", f"--as={200 << 20}"], ["g++", "-c", "large.cpp"]
    for launcher in ([], [COMMAND, "cc"]):
        assert "memory" in builder.run(*limited, *launcher, *command, status=1).stderr
    builder.cc(*command)
    builder.run(*limited, COMMAND, "cc", *command)


@pytest.mark.parametrize(
    "flags, made",
    [
        ("-c main.c -fstack-usage", "main.su"),
        ("-c main.c --coverage", "main.gcno"),
        ("-c main.c -g -gsplit-dwarf", "main.dwo"),
        ("-c main.c -save-temps", "main.i"),
        ("-c main.c -Wp,-MD,kbuild.d", "kbuild.d"),
        ("-c main.c -Wa,-adhln=main.lst", "main.lst"),
        ("-c main.c -S", "main.s"),
        ("-c main.c main.cpp", "main.o"),
        ("main.c -o program", "program"),
    ],
)
def test_what_no_record_can_replay_is_left_to_the_compiler(builder, flags, made):
    for _ in range(2):
        builder.cc("gcc", "-Imy include", *flags.split())
        (builder.folder / made).unlink()
    assert builder.counts() == (0, 0)


def test_a_response_file_counts_by_its_words(builder):
    for number in (5, 6, 5):
        builder.write("number.h", "")
        builder.write("flags.rsp", f"-DNUMBER={number} -c main.c")
        builder.cc("gcc", "@flags.rsp")
        assert result_of(builder) == f"main.c {number}"
    assert builder.counts() == (2, 1)


def test_without_a_daemon_the_compiler_runs(builder):
    said = builder.cc("gcc", "-Imy include", "-c", "main.c", OPKILN_MAX_SIZE="nonsense")
    assert said.stderr == ""
    assert result_of(builder) == "main.c 1"
    settings = {"OPKILN_MAX_SIZE": "nonsense", "OPKILN_VERBOSE": "true"}
    said = builder.cc("gcc", "-Imy include", "-c", "main.c", **settings)
    assert "runs uncached: OPKILN_MAX_SIZE" in said.stderr


def test_no_compile_holds_except_under_run(builder):
    command = ["gcc", "-Imy include", "-c", "main.c"]
    assert "OPKILN_NO_COMPILE" in builder.cc(*command, status=1, OPKILN_NO_COMPILE="1").stderr
    builder.under_run(*command, OPKILN_NO_COMPILE="1")
    builder.cc(*command, OPKILN_NO_COMPILE="1")
    assert builder.counts() == (1, 1)


def test_an_interrupted_compile_ends(builder):
    noted = builder.folder / "compiler.pid"
    script = f'case "$*" in *main.c*) echo $$ >{noted}; exec sleep 600;; esac; exec gcc "$@"'
    process = builder.start(COMMAND, "cc", builder.script("slow-cc", script), "-c", "main.c")
    compiler = wait_until(lambda: noted.exists() and noted.read_text().strip())
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT
    wait_until(lambda: not Path("/proc", compiler).exists())


@pytest.mark.parametrize(
    ("meanwhile", "compiles"),
    [("ln {folder}/n.h elsewhere.h", 1), ("ln -f newer.h {folder}/n.h", 2)],
)
@pytest.mark.parametrize("folder", ["torch/include", "include"])
def test_a_header_that_uv_links_elsewhere_meanwhile_is_no_change(
    builder, folder, meanwhile, compiles
):
    builder.write(f"{folder}/n.h", "#define N 1\n")
    builder.write("newer.h", "#define N 2\n")
    builder.write("a.cpp", "#include <n.h>\nint n = N;\n")
    watched = WatchedCompiler(builder)
    for action in (meanwhile.format(folder=folder), ""):
        watched.does("after", action)
        builder.cc(watched.path, f"-I{builder.folder}/{folder}", "-c", "a.cpp")
    assert len(watched.started()) == compiles
