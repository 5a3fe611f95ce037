"""Reads the server's name out of a TLS ClientHello (RFC 8446, 4.1.2, and RFC 6066, 3)."""

from collections.abc import Callable

HANDSHAKE = 22
_MAX_HELLO_BYTES = 1 << 16


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, count: int) -> bytes:
        if count > len(self.rest):
            raise ValueError("cut short")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def vector(self, width: int) -> bytes:
        return self.take(int.from_bytes(self.take(width)))


def read_hello(data: bytes, more: Callable[[], bytes]) -> tuple[bytes, str | None]:
    """Return all the bytes read, and the server name. Raise ValueError unless it is one valid ClientHello."""
    message, position = b"", 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        header = data[position : position + 5]
        end = position + 5 + int.from_bytes(header[3:])
        if header[:1] not in (b"", bytes([HANDSHAKE])) or end > _MAX_HELLO_BYTES:
            raise ValueError("not a handshake")
        if len(header) == 5 and len(data) >= end:
            message, position = message + data[position + 5 : end], end
        elif piece := more():
            data += piece
        else:
            raise ValueError("cut short")
    if message[0] != 1:
        raise ValueError("not a ClientHello")
    return data, _server_name(_Reader(_Reader(message[1:]).vector(3)))


def _server_name(hello: _Reader) -> str | None:
    # The version and the random; then the session, the ciphers and the compression methods.
    hello.take(34)
    for width in (1, 2, 1):
        hello.vector(width)
    extensions, names = _Reader(hello.vector(2) if hello.rest else b""), []
    while extensions.rest:
        kind, body = extensions.take(2), extensions.vector(2)
        listed = _Reader(_Reader(body).vector(2) if kind == b"\0\0" else b"")
        while listed.rest:
            listed.take(1)
            names.append(listed.vector(2))
    # With two names, a server might use the one that we did not check.
    if len(names) > 1:
        raise ValueError("several names")
    return names[0].decode("ascii") if names else None
