"""Includes and imports run one way, as docs/architecture.md says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OP_HEADERS = "kernels/include/opkiln/"

# The longest folder that a file is in says what it may include.
MAY_INCLUDE = {
    "kernels/norms/": ("kernels/norms/", "kernels/common/", OP_HEADERS),
    "kernels/softmax/": ("kernels/softmax/", "kernels/common/", OP_HEADERS),
    "kernels/optimizers/": ("kernels/optimizers/", "kernels/common/", OP_HEADERS),
    "kernels/include/": (OP_HEADERS,),
    "kernels/common/": ("kernels/common/", OP_HEADERS),
    "base/": ("base/",),
    "cache/": ("cache/", "base/"),
    "client/": ("client/", "base/", OP_HEADERS),
    "client/lazy/": ("client/lazy/",),
    "client/include/": ("client/include/", OP_HEADERS),
    "daemon/": ("daemon/", "cache/", "base/", "client/protocol/", OP_HEADERS),
    # The daemon itself must never initialise CUDA, but the command may.
    "daemon/cli/": ("daemon/", "cache/", "base/", "client/protocol/", "client/runtime/gpus.hpp"),
}
# Each includes only those before it.
DAEMON_LAYERS = [
    "build",
    "inputs",
    "toolchain",
    "compile",
    "executors",
    "recipes",
    "prewarm",
    "server",
    "cli",
]
DAEMON_PROGRAMS = ["worker", "nvrtc"]
SEARCHED = [".", "kernels/include", "kernels/common", "client/include"]
# What PyTorch and Triton bring their own copies of, and what ops must not depend on.
FOREIGN = re.compile(r"(llvm|clang|lld|curl|openssl|torch|ATen|c10)/|sqlite|zstd|cuda|nvrtc")


def files(folder, *endings):
    found = [path for ending in endings for path in (ROOT / folder).rglob(f"*.{ending}")]
    assert found
    return found


def includes(folder):
    """Each (file, name, the file of ours that it names or None), relative to the root."""
    for path in files(folder, "h", "hpp", "cpp", "cu", "cuh"):
        for name in re.findall(
            r'^\s*#\s*include\s*[<"](.*?)[>"]', path.read_text("utf-8"), re.MULTILINE
        ):
            places = [path.parent, path.parent.parent, *(ROOT / each for each in SEARCHED)]
            ours = [(place / name).resolve() for place in places if (place / name).is_file()]
            yield (
                str(path.relative_to(ROOT)),
                name,
                str(ours[0].relative_to(ROOT)) if ours else None,
            )


@pytest.mark.parametrize("folder", ["kernels", "base", "cache", "client", "daemon"])
def test_includes_run_one_way(folder):
    for file, _, target in includes(folder):
        allowed = MAY_INCLUDE[max(filter(file.startswith, MAY_INCLUDE), key=len)]
        assert target is None or target.startswith(allowed), f"{file} includes {target}"


def test_the_clients_layers_do_not_look_up():
    def layer(path):
        return {"launcher": 1, "runtime": 1, "python": 2, "capi": 2}.get(path.split("/")[1], 0)

    for file, _, target in includes("client"):
        assert target is None or layer(target) <= layer(file), f"{file} includes {target}"


def test_the_daemon_has_the_folders_of_its_layout():
    def entries(folder):
        return {path.name for path in (ROOT / folder).iterdir()}

    assert entries("daemon") == {*DAEMON_LAYERS, *DAEMON_PROGRAMS, "CMakeLists.txt"}
    assert entries("daemon/recipes") <= {"op", "extension", "command", "merge", "jit", "wheel"}


def test_the_daemons_folders_do_not_look_up():
    def layer(path):
        top, folder = path.split("/")[:2]
        return [*DAEMON_LAYERS, *DAEMON_PROGRAMS].index(folder) if top == "daemon" else -1

    for file, _, target in includes("daemon"):
        assert target is None or layer(target) <= layer(file), f"{file} includes {target}"


def test_only_an_executor_names_a_scheduler():
    scheduler = re.compile(r"slurm|\bray\b", re.IGNORECASE)
    for folder in ("base", "cache", "client", "daemon"):
        for path in files(folder, "hpp", "cpp"):
            if path.parent != ROOT / "daemon/executors":
                assert not scheduler.search(path.read_text("utf-8")), path


def test_kernels_need_no_header_and_the_client_no_large_library():
    assert not [(file, name) for file, name, target in includes("kernels") if target is None]
    guests = [*includes("client"), *includes("base")]
    outside = {name for _, name, target in guests if target is None}
    assert not list(filter(FOREIGN.match, outside))
