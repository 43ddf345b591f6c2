"""The process that calls the driver, as seen through libcuda.cpp."""

import struct

_CALL = struct.Struct("48sQ11Q")
_FINISH, _READ, _READ_TEXT, _WRITE, _WRITE_TEXT = range(5)


class Caller:
    def __init__(self, connection):
        self.connection = connection
        self._incoming = connection.makefile("rb")

    def calls(self):
        """Yields each call's name, thread and argument words until the process ends."""
        while header := self._incoming.read(_CALL.size):
            name, thread, *words = _CALL.unpack(header)
            yield name.rstrip(b"\0").decode(), thread, words

    def finish(self, result):
        self._command(_FINISH, 0, result)

    def read(self, address, size):
        self._command(_READ, address, size)
        return self._incoming.read(size)

    def read_words(self, address, count):
        return struct.unpack(f"{count}Q", self.read(address, 8 * count))

    def read_text(self, address):
        self._command(_READ_TEXT, address, 0)
        (size,) = struct.unpack("Q", self._incoming.read(8))
        return self._incoming.read(size).decode(errors="replace")

    def write(self, address, data):
        self._command(_WRITE, address, len(data), data)

    def write_int(self, address, value):
        self.write(address, struct.pack("i", value))

    def write_word(self, address, value):
        self.write(address, struct.pack("Q", value))

    def write_text(self, address, text):
        """Stores a pointer to a lasting copy."""
        data = text.encode()
        self._command(_WRITE_TEXT, address, len(data), data)

    def _command(self, kind, address, value, data=b""):
        self.connection.sendall(struct.pack("3Q", kind, address, value) + data)
