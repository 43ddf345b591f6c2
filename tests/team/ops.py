"""A tiny op, which each node has under a path of its own."""

import json
import random
from pathlib import Path

from support.node import wait_until


def write_op(node, answer=42):
    return node.write("answer.cpp", f'extern "C" int answer() {{ return {answer}; }}')


def load(node, answer=42, **options):
    """Loads and calls the op in a new process, and returns what that wrote to stderr."""
    write_op(node, answer)
    code = f"import opkiln; assert opkiln.load_op('answer.cpp').answer() == {answer}"
    return node.python(code, **options).stderr


def prewarm(node, *arguments, **options):
    return node.opkiln("prewarm", write_op(node), *arguments, **options)


def counts(node, *names):
    stats = node.stats()
    return tuple(stats[name] for name in names)


def wait_for_uploads(node):
    wait_until(lambda: counts(node, "queued_uploads") == (0,))


def write_large_op(node, size):
    """Its library has that many bytes that do not compress."""
    noise, piece, lines = random.Random(0), 32 << 20, [".section .rodata"]
    for done in range(0, size, piece):
        data = node.folder / f"noise{done}.bin"
        data.write_bytes(noise.randbytes(min(piece, size - done)))
        lines.append(f'.incbin "{data}"')
    embed = "asm({});".format(json.dumps("\n".join([*lines, ".text"])))
    return node.write("large.cpp", f'#include <cstdlib>\n{embed}\nextern "C" void nothing() {{}}')


def daemon_peak(node):
    """In bytes."""
    status = Path(f"/proc/{node.report('daemon', 'status')['pid']}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
