"""What users type reaches the compiler, the key ring and their own shell whole."""

import os
import re

import pytest
from support.node import COMMAND


@pytest.mark.parametrize("value", ["1\n+ 2", "1 \\\r\n+ 2", "3\n", "3 // three\n"])
def test_a_define_of_several_lines(kiln, value):
    assert kiln.value(kiln.op("N"), defines={"N": value}) == 3
    assert kiln.value(kiln.op("N"), flags=[f"-DN={value}"]) == 3


def test_a_comment_that_would_hide_a_line_is_refused(kiln):
    assert "the macro N has several lines" in kiln.error(kiln.op("N"), defines={"N": "1 //\n+ 2"})


def test_braces_take_ranges(node):
    path = node.write("k.cu", "template <int A, int B> __global__ void k() {}")
    node.opkiln("prewarm", path, CUDA_VISIBLE_DEVICES="", TORCH_CUDA_ARCH_LIST=None)
    wish = ["--arch", "9.0", "--check", "--kernel", "k<{1..-1},{2..5..2}>"]
    done = node.opkiln("prewarm", path, *wish, status=1)
    named = set(re.findall(r"k<(-?\d),(\d)>", done.stdout + done.stderr))
    assert named == {(a, b) for a in ("1", "0", "-1") for b in "24"}


def test_every_key_in_a_file_is_trusted(kiln, make_node):
    node = kiln.node
    kiln.value(kiln.op("1"))
    for name in "abc":
        node.opkiln("keygen", name)
        node.opkiln("export", f"{name}.bundle", OPKILN_SIGNING_KEY=f"{name}.key")
    both = node.write("both.pub", "".join((node.folder / f"{x}.pub").read_text() for x in "ab"))
    for name, status in zip("abc", (0, 0, 1)):
        other = make_node(OPKILN_TRUSTED_KEYS=both)
        other.opkiln("import", node.folder / f"{name}.bundle", status=status)


def test_the_suggested_command_works_for_a_latin_1_path(kiln):
    path = kiln.node.write(os.fsdecode(b"l'caf\xe9.cpp"), 'extern "C" int value() { return 1; }')
    message = kiln.error(path, {"OPKILN_NO_COMPILE": 1})
    command = re.search("`(.*?)`", message)[1]
    search = f"{os.path.dirname(COMMAND)}:{os.environ['PATH']}"
    kiln.node.run("bash", "-c", f"{command} >/dev/null", PATH=search)
    assert kiln.value(path, {"OPKILN_NO_COMPILE": 1}) == 1
