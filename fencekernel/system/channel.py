"""Sends JSON objects, and descriptors with them, over a Unix socket that keeps message boundaries."""

import json
import os
import socket
import struct
from _thread import allocate_lock
from collections.abc import Sequence

from fencekernel.model.json_values import JsonObject

# A longer message goes in several packets. Each begins with a byte that says whether more follow.
PACKET_BYTES = 1 << 15
_MORE, _LAST = b"+", b"."
CREDENTIALS = struct.Struct("=iII")


class Channel:
    """One end of such a socket. `receive` raises EOFError once the other has gone."""

    def __init__(self, link: socket.socket) -> None:
        self.link, self._sending = link, allocate_lock()

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(first), cls(second)

    @classmethod
    def connect(cls, path: str) -> "Channel":
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            link.connect(path)
        except OSError:
            link.close()
            raise
        return cls(link)

    def fileno(self) -> int:
        return self.link.fileno()

    def close(self) -> None:
        self.link.close()

    def peer(self) -> tuple[int, int, int]:
        """Return the pid, uid and gid that the kernel noted for the other end."""
        return CREDENTIALS.unpack(
            self.link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        )

    def send(self, message: JsonObject, descriptors: Sequence[int] = ()) -> None:
        data = json.dumps(message).encode()
        with self._sending:
            for start in range(0, len(data), PACKET_BYTES):
                end = start + PACKET_BYTES
                packet = (_MORE if end < len(data) else _LAST) + data[start:end]
                if descriptors and not start:
                    socket.send_fds(self.link, [packet], descriptors)
                else:
                    self.link.send(packet)

    def receive(self, limit: int = PACKET_BYTES) -> JsonObject:
        return self.receive_with(0, limit)[0]

    def receive_with(self, max_descriptors: int, limit: int = PACKET_BYTES) -> tuple[JsonObject, list[int]]:
        """Return a message and its descriptors. Raise ValueError if it is too long, or is no JSON object."""
        data, descriptors = bytearray(), list[int]()
        while True:
            try:
                if max_descriptors and not data:
                    packet, descriptors, _, _ = socket.recv_fds(self.link, PACKET_BYTES + 1, max_descriptors)
                else:
                    packet = self.link.recv(PACKET_BYTES + 1)
            except ConnectionResetError:
                packet = b""
            if len(packet) < 2:
                raise EOFError
            data += packet[1:]
            if len(data) + (packet[:1] == _MORE) > limit:
                raise ValueError(f"it is larger than {limit >> 10:,} kB")
            if packet[:1] != _MORE:
                break
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return parse_message(data), descriptors


def parse_message(data: bytes | bytearray) -> JsonObject:
    try:
        message = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(message, dict):
        raise ValueError("it is not a JSON object")
    return message
