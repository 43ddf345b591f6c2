"""Large header trees are watched in place of being checked at each load, and just as exactly."""

import mmap
import os
import time
from pathlib import Path

import pytest
from support.extensions import source

MANY = "".join(f"#include <many/{number}.h>\n" for number in range(100))


def append(path):
    with open(path, "a") as file:
        file.write("#undef VALUE\n#define VALUE 2\n")


def in_place(tree):
    before = (tree / "many/99.h").stat()
    (tree / "many/99.h").write_text("#define VALUE 2\n")
    os.utime(tree / "many/99.h", ns=(before.st_atime_ns, before.st_mtime_ns))


def mapped(tree):
    with open(tree / "many/99.h", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[-2:-1] = b"2"


def renamed_over(tree):
    (tree.parent / "new.h").write_text("#define VALUE 2\n")
    os.replace(tree.parent / "new.h", tree / "many/99.h")


def link_repointed(tree):
    (tree.parent / "hop.h").unlink()
    (tree.parent / "new.h").write_text("#undef VALUE\n#define VALUE 2\n")
    (tree.parent / "hop.h").symlink_to("new.h")


def tree_swapped(tree):
    os.rename(tree, tree.with_name("old"))
    (tree / "many").mkdir(parents=True)
    for file in tree.with_name("old").glob("many/*"):
        (tree / "many" / file.name).write_text(file.read_text().replace("VALUE 1", "VALUE 2"))
    (tree / "last.h").touch()


CHANGES = {
    "in place": in_place,
    "through a mapping": mapped,
    "through another link": lambda tree: append(tree.parent / "hard.h"),
    "renamed over": renamed_over,
    "behind a symbolic link": link_repointed,
    "the whole tree": tree_swapped,
    "a header that was asked for": lambda tree: append(tree / "optional.h"),
}


def watches(node):
    pid = node.report("daemon", "status")["pid"]
    return sum(
        info.read_text().count("inotify wd") for info in Path(f"/proc/{pid}/fdinfo").iterdir()
    )


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_seen(project, change):
    tree = project.folder / "tree"
    for number in range(100):
        project.write(f"tree/many/{number}.h", "#define VALUE 1\n")
    os.link(tree / "many/99.h", project.folder / "hard.h")
    project.write("empty.h", "")
    (project.folder / "hop.h").symlink_to("empty.h")
    (tree / "last.h").symlink_to("../hop.h")
    optional = "#if __has_include(<optional.h>)\n#include <optional.h>\n#endif\n"
    project.write("main.cpp", MANY + optional + source("VALUE", "<last.h>"))
    time.sleep(0.15)  # Folders that have just changed are not relied on.
    for _ in range(3):
        assert project.answer("main.cpp", cflags=["-Itree"]) == 1
    assert watches(project.node) == 100
    CHANGES[change](tree)
    assert project.answer("main.cpp", cflags=["-Itree"]) == 2
