"""Prewarm lists and recordings, against ones of a tenth of the size."""

import tempfile

from harness import interleave, report, timed
from support.node import Node

SMALL, LARGE = 300, 3000
RECORD = """
    import opkiln, sys
    for number in range({}):
        try:
            opkiln.load_op("cell.cpp", source="// a line of a notebook\\n" * 200 + f"// {{number}}")
        except opkiln.Error:
            pass
"""


def planning(node, count):
    numbers = ",".join(map(str, range(count)))
    node.write(f"op{count}/k.cu", "template <int A> __global__ void k(float* x) { *x = A; }")
    node.write(f"op{count}/op.toml", f'sources = ["k.cu"]\nvariants = ["k<{{{numbers}}}>"]')
    entries = (f'[[op]]\nname = "./op{count}"\nkernels = ["k<{n}>"]\n' for n in range(count))
    path = node.write(f"{count}.toml", "version = 1\n" + "".join(entries))
    node.opkiln("prewarm", f"./op{count}", CUDA_VISIBLE_DEVICES="", TORCH_CUDA_ARCH_LIST=None)
    return timed(lambda: node.opkiln("prewarm", "--file", path, "--arch=9.0", "--check", status=1))


def recording(node, count):
    """A miss is recorded too, and takes no compiler's time."""

    def record():
        path = tempfile.mkdtemp(dir=node.folder) + "/ops.toml"
        node.python(RECORD.format(count), OPKILN_RECORD=path, OPKILN_NO_COMPILE=1)

    return timed(record)


def main():
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder)
        for case, make in (("checking a list", planning), ("recording", recording)):
            taken = interleave({count: make(node, count) for count in (SMALL, LARGE)}, 3)
            report(f"{case} of {LARGE}", taken[LARGE], f"of {SMALL}", taken[SMALL], 1 / 12)
        node.stop()


main()
