"""Under random edits to random headers and libraries, a load behaves like a fresh build."""

import contextlib
import os
import random
import re
import sqlite3
import subprocess

import opkiln
import pytest
from support.libraries import build_library
from support.toolchains import nvrtc

pytestmark = pytest.mark.extended

FOLDERS = ["op", "op/sub", "a", "a/sub", "b", "b/sub", "c", "c/sub"]
SEARCHED = ["a", "b", "c"]
LEVELS = 5
WRAPPER = "#define HAS(header) __has_include(header)"
DEPFILE_FLAGS = [[], ["-MMD"], ["-MD", "-MF", "own.d"]]


class Tree:
    """Header hN.h adds terms to a sum, and includes only higher N. Folder c has each at first."""

    def __init__(self, root, seed):
        self.root, self.random = root, random.Random(seed)
        self.history, self.lost = [], None
        for folder in FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for level in range(LEVELS):
            for folder in ("c", "c/sub", self.random.choice(FOLDERS)):
                self.write(folder, level)

    def mention(self, level):
        name = f"{self.random.choice(['', 'sub/'])}h{level}.h"
        spelled = self.random.choice([f'"{name}"', f"<{name}>"])
        marker = spelled.replace("h", "x", 1)
        return self.random.choice(
            [
                f"#include {spelled}",
                f"#include {spelled}",
                f'#include "../c/{name}"',
                f"#undef NEXT\n#define NEXT {spelled}\n#include NEXT",
                f"#if __has_include({marker})\n+ 7\n#endif",
                f"#if HAS({marker})\n+ 11\n#endif",
                f"#undef ASKED\n#define ASKED {marker}\n#if HAS(ASKED)\n+ 13\n#endif",
                f"#if MODE\n#include {spelled}\n#endif",
            ]
        )

    def body(self, first_level):
        later = range(first_level, LEVELS)
        mentions = map(self.mention, self.random.sample(later, min(2, len(later))))
        return "\n".join([f"+ {self.random.randrange(1000, 9999)}", *mentions, ""])

    def write(self, folder, level):
        path = self.root / folder / f"h{level}.h"
        before = path.stat() if path.exists() else None
        self.history.append((path, path.read_text() if before else None))
        path.write_text(self.body(level + 1))
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def edit(self):
        if self.lost:
            self.write(*self.lost)
            self.lost = None
        folder, level = self.random.choice(FOLDERS), self.random.randrange(LEVELS)
        action = self.random.choice(["write", "write", "remove", "marker", "undo"])
        if action == "write":
            self.write(folder, level)
        elif action == "marker":
            marker = self.root / folder / f"x{level}.h"
            marker.unlink() if marker.exists() else marker.touch()
        elif action == "remove":
            path = self.root / folder / f"h{level}.h"
            self.lost = (folder, level) if folder.startswith("c") and path.exists() else None
            path.unlink(missing_ok=True)
        elif self.history and self.history[-1][1]:
            path, text = self.history.pop()
            path.write_text(text)


def fresh_value(program, source, folders, mode):
    """What a preprocessor of that family makes of the sum, with no cache in between."""
    command = [
        program,
        "-E",
        "-P",
        "-xc++",
        f"-DMODE={mode}",
        *(f"-I{it}" for it in folders),
        source,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return None
    return sum(int(term) for term in done.stdout.split("return")[1].split(";")[0].split("+"))


def check_random_edits(kiln, program, seed, rounds, make_source, value_of):
    """`value_of` gives None where a header is missing."""
    tree = Tree(kiln.node.folder, seed)
    source = make_source(f'0\n#include "h0.h"\n{tree.body(1)}')
    order, mode, values = list(SEARCHED), 0, []
    for _ in range(rounds):
        tree.edit()
        if tree.random.random() < 0.1:
            tree.random.shuffle(order)
        mode ^= tree.random.random() < 0.1
        folders = [tree.root / name for name in order]
        value = value_of(source, folders, mode, tree.random)
        assert value == fresh_value(program, source, folders, mode)
        values.append(value)
    assert len(set(values)) > 2
    successes = rounds - values.count(None)
    assert successes - kiln.compiles() > rounds / 4


def check_host_code(kiln, compiler, seed, rounds):
    def value_of(source, folders, mode, choose):
        options = {
            "include_dirs": folders,
            "defines": {"MODE": mode},
            "flags": choose.choice(DEPFILE_FLAGS),
        }
        try:
            return kiln.value(source.parent, {"CXX": "g++"}, **options)
        except opkiln.Error as error:
            assert "not found" in str(error) or "No such file" in str(error)
            return None

    def make_source(total):
        return kiln.op(total, head=WRAPPER, compiler=compiler) / "op.cpp"

    program = "clang++-19" if compiler == "auto" else "g++"
    check_random_edits(kiln, program, seed, rounds, make_source, value_of)


def check_device_code(kiln, seed, rounds):
    def value_of(source, folders, mode, _):
        options = [*(f"--include={folder}" for folder in folders), f"--define=MODE={mode}"]
        done = kiln.node.opkiln("prewarm", source, "--arch=compute_90", *options, status=None)
        if done.returncode:
            assert "open source file" in done.stderr
            return None
        return int(re.search(r"\.u32 total = (\d+)", latest_ptx(kiln.node))[1])

    def make_source(total):
        text = f"""{WRAPPER}
            __device__ constexpr int sum() {{ return {total}; }}
            __device__ int total = sum();
            __global__ void k() {{ ++total; }}"""
        return kiln.node.write("op/op.cu", text)

    kiln.node.env["OPKILN_NVRTC"] = str(nvrtc("13.0"))
    check_random_edits(kiln, "clang++-19", seed, rounds, make_source, value_of)


def latest_ptx(node):
    """Of the record that was used last."""
    digest = next(row["artifact"] for row in node.report("ls") if row["kind"] == "device")
    with contextlib.closing(sqlite3.connect(node.store / "store.db")) as database:
        query = "SELECT data FROM artifacts WHERE digest = ?"
        (compressed,) = database.execute(query, [bytes.fromhex(digest)]).fetchone()
    return subprocess.check_output(["zstd", "-d"], input=compressed).decode()


def check_links(kiln, seed, rounds):
    choose, root = random.Random(seed), kiln.node.folder
    op = kiln.op("part()", head='extern "C" int part();')
    kiln.node.write("main.c", "int part(void); int main(void) { return part(); }")
    build_library(root / "c/libpart.a", 1)
    flags = ["-La", "-Wl,-L,b", "-Wl,-Lc", "-Wl,-lpart"]
    for number in range(2, 2 + rounds):
        folder = choose.choice(SEARCHED)
        library = root / folder / "libpart.a"
        action = choose.choice(["plain", "thin", "member", "script", "remove", "nothing"])
        if action in ("plain", "thin"):
            build_library(library, number, thin=action == "thin")
        elif action == "member":
            build_library(root / folder / "libreal.a", number, thin=True)
        elif action == "script":
            real = build_library(root / folder / "libreal.a", number, thin=True)
            library.write_text(f"GROUP({real})")
        elif action == "remove" and folder != "c":
            library.unlink(missing_ok=True)
        kiln.node.run("gcc", "main.c", *flags, "-o", "fresh")
        assert kiln.value(op, flags=flags) == kiln.node.run(root / "fresh", status=None).returncode
    assert 2 < kiln.compiles() < rounds


@pytest.mark.parametrize("seed", [1, 2])
def test_random_edits(kiln, compiler, seed):
    check_host_code(kiln, compiler, seed, 60)


def test_random_edits_of_device_code(kiln):
    check_device_code(kiln, 1, 30)


def test_random_edits_of_libraries(kiln):
    check_links(kiln, 1, 30)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 13))
def test_many_random_edits(kiln, compiler, seed):
    check_host_code(kiln, compiler, seed, 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("check", [check_device_code, check_links])
def test_many_random_edits_of_device_code_and_libraries(kiln, check, seed):
    check(kiln, seed, 100)
