"""Under random edits to a random include tree, a load behaves like a fresh build."""

import os
import random
import subprocess

import pytest

FOLDERS = ["op", "op/sub", "a", "a/sub", "b", "b/sub", "c", "c/sub"]
SEARCHED = ["a", "b", "c"]
LEVELS = 5


class Tree:
    """Header hN.h adds terms to a sum, and includes only higher N. Folder c always has each."""

    def __init__(self, root, seed):
        self.root, self.random = root, random.Random(seed)
        self.history = []
        for folder in FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for level in range(LEVELS):
            for folder in ("c", "c/sub", self.random.choice(FOLDERS)):
                self.write(folder, level)

    def mention(self, level):
        name = f"{self.random.choice(['', 'sub/'])}h{level}.h"
        spelled = self.random.choice([f'"{name}"', f"<{name}>"])
        return self.random.choice(
            [
                f"#include {spelled}",
                f"#include {spelled}",
                f'#include "../c/{name}"',
                f"#undef NEXT\n#define NEXT {spelled}\n#include NEXT",
                f"#if __has_include({spelled.replace('h', 'x', 1)})\n+ 7\n#endif",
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
        folder, level = self.random.choice(FOLDERS), self.random.randrange(LEVELS)
        action = self.random.choice(["write", "write", "remove", "marker", "undo"])
        if action == "write":
            self.write(folder, level)
        elif action == "marker":
            marker = self.root / folder / f"x{level}.h"
            marker.unlink() if marker.exists() else marker.touch()
        elif action == "remove" and not folder.startswith("c"):
            (self.root / folder / f"h{level}.h").unlink(missing_ok=True)
        elif self.history and self.history[-1][1]:
            path, text = self.history.pop()
            path.write_text(text)


def fresh_value(program, source, folders, mode):
    """What a preprocessor of that family makes of the sum, with no cache in between."""
    command = [
        program,
        "-E",
        "-P",
        f"-DMODE={mode}",
        *(f"-I{folder}" for folder in folders),
        source,
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(term) for term in text.split("return")[1].split(";")[0].split("+"))


def check_random_edits(kiln, compiler, seed, rounds):
    tree = Tree(kiln.node.folder, seed)
    op = kiln.op(f'0\n#include "h0.h"\n{tree.body(1)}', compiler=compiler)
    program = "clang++-19" if compiler == "auto" else "g++"
    order, mode, values = list(SEARCHED), 0, set()
    for _ in range(rounds):
        tree.edit()
        if tree.random.random() < 0.1:
            tree.random.shuffle(order)
        mode ^= tree.random.random() < 0.1
        folders = [tree.root / name for name in order]
        value = kiln.value(op, {"CXX": "g++"}, include_dirs=folders, defines={"MODE": mode})
        assert value == fresh_value(program, op / "op.cpp", folders, mode)
        values.add(value)
    assert len(values) > 2
    assert kiln.node.stats()["local_hits"] > rounds / 4


@pytest.mark.parametrize("seed", [1, 2])
def test_random_edits(kiln, compiler, seed):
    check_random_edits(kiln, compiler, seed, 60)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 13))
def test_many_random_edits(kiln, compiler, seed):
    check_random_edits(kiln, compiler, seed, 150)
