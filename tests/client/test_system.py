"""opkiln._system: libraries, torch's build and GPUs, against binutils and the loader."""

import re
import subprocess

import opkiln
import pytest
from opkiln import _native
from opkiln._packages.library import Library
from opkiln._system.torch_build import TorchBuild, find_torch
from support.driver import environment

OLD_PATH = "/home/builder/site/answer"


def readelf(path, option):
    return subprocess.check_output(["readelf", option, path], text=True)


@pytest.fixture(params=["--enable-new-dtags", "--disable-new-dtags"])
def library(request, node):
    """The linker stores the name `answer` as the tail of the run path."""
    node.write("a.c", '#include <stdlib.h>\nint answer(void) { return atoi(getenv("N")); }')
    flags = f"-Wl,{request.param},-rpath,$ORIGIN/lib:{OLD_PATH}"
    node.run("gcc", "-shared", "-fPIC", flags, "a.c", "-o", "a.so")
    return node.folder / "a.so"


def test_a_library_is_read_as_readelf_reads_it(library):
    read = Library(library)
    assert read.needed == re.findall(r"Shared library: \[(.*)\]", readelf(library, "-d"))
    assert read.glibc == 2000 + max(map(int, re.findall(r"GLIBC_2.(\d+)", readelf(library, "-V"))))
    assert read.raw_run_path == ["$ORIGIN/lib", OLD_PATH]
    assert read.run_path == [f"{library.parent}/lib", OLD_PATH]
    assert "answer" in read.symbols(defined=True)
    assert read.symbols(defined=False) == {"atoi", "getenv"}
    assert not read.has_device_code and not read.targets()


@pytest.mark.parametrize("entries", [["$ORIGIN/x", "/y"], []])
def test_a_run_path_is_replaced_and_a_name_in_its_tail_survives(node, library, entries):
    assert b"\0answer\0" not in library.read_bytes().partition(OLD_PATH.encode())[0]
    Library(library).set_run_path(entries)
    assert Library(library).raw_run_path == entries
    shown = re.findall(r"path: \[(.*)\]", readelf(library, "-d"))
    assert shown == ([":".join(entries)] if entries else [])
    assert b"builder" not in library.read_bytes()
    assert node.python("import ctypes; print(ctypes.CDLL('./a.so').answer())", N=7).stdout == "7\n"


def test_a_run_path_that_does_not_fit_changes_nothing(library):
    before = library.read_bytes()
    with pytest.raises(ValueError, match="no room"):
        Library(library).set_run_path(["/" + "x" * 60])
    assert library.read_bytes() == before


def test_what_is_no_library_is_refused(library):
    whole = library.read_bytes()
    for data in (b"", b"INPUT(-lc)", whole[:40], whole[:-100]):
        library.write_bytes(data)
        with pytest.raises(ValueError, match="not a 64-bit library"):
            Library(library)
    with pytest.raises(FileNotFoundError):
        Library(library.with_name("absent.so"))


def test_torch_is_found_in_other_folders_in_order(node):
    text = "__version__ = '2.1.0'\ncuda: Optional[str] = '12.1'\ngit_version = \"abc\"\n"
    first = node.write("first/torch/version.py", text).parent
    second = node.write("second/torch/version.py", "__version__ = '2.2'\ncuda = None\n").parent
    folders = [str(node.folder), str(first.parent), str(second.parent)]
    assert find_torch(folders) == TorchBuild(first, "2.1.0", "12.1", "abc")
    assert find_torch(folders[::-1]) == TorchBuild(second, "2.2", None, "")
    assert find_torch(folders[:1]) is None


def test_targets_and_the_gpus_that_run_them():
    assert _native.parse_targets("8.0;9.0+PTX") == ["sm_80", "sm_90", "compute_90"]
    with pytest.raises(opkiln.Error, match='"fast"'):
        _native.parse_targets("8.0 fast")
    targets = ["sm_75", "sm_80", "sm_89", "sm_90a", "compute_75", "compute_90"]
    assert [it for it in targets if _native.target_serves(it, "sm_86")] == ["sm_80", "compute_75"]
    assert _native.target_serves("sm_90a", "sm_90")


def test_listing_gpus_leaves_the_driver_unloaded(node):
    code = """
        from opkiln._system import gpus
        print(gpus.visible_gpus())
        assert "libcuda" not in open("/proc/self/maps").read()
    """
    assert node.python(code, **environment("8.0,9.0")).stdout == "['sm_80', 'sm_90']\n"
    assert node.python(code, CUDA_VISIBLE_DEVICES="").stdout == "[]\n"
