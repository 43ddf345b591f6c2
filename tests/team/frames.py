"""zstd frames that no compressor would write, after RFC 8878."""

import struct
import subprocess

BLOCK = 128 << 10


def _frame(stated_size, blocks):
    """A block is its kind, the size that it unpacks to, and its bytes."""
    if stated_size is None:
        pieces = [b"\x28\xb5\x2f\xfd\x00\x38"]
    else:
        pieces = [b"\x28\xb5\x2f\xfd\xc0\x38", struct.pack("<Q", stated_size)]
    for number, (kind, size, data) in enumerate(blocks, 1):
        pieces += [((number == len(blocks)) | kind << 1 | size << 3).to_bytes(3, "little"), data]
    return b"".join(pieces)


def stored(data):
    return _frame(len(data), [(0, len(data), data)])


def zeros(size, stated_size):
    """Unpacks to `size` bytes, 32,768 times its own length."""
    return _frame(stated_size, [(1, BLOCK, b"\0")] * (size // BLOCK))


def unpacked(frame):
    return subprocess.run(["zstd", "-dc"], input=frame, capture_output=True, check=True).stdout
