"""Lets a process without root ask a root process for a few named things.

Requests are JSON, so root unpickles nothing. Only root's answers are pickled.
"""

import json
import os
import pickle
import socket
import struct
from collections.abc import Callable, Mapping
from select import select
from typing import Any

from fencekernel.model.errors import FencekernelError

Handlers = Mapping[str, Callable[..., object]]
_LENGTH = struct.Struct("=Q")
_MAX_REQUEST_BYTES = 1 << 28


class _End:
    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def fileno(self) -> int:
        return self._link.fileno()

    def close(self) -> None:
        self._link.close()

    def is_ready(self, seconds: float | None) -> bool:
        """Wait for a message, or for the other end to close."""
        return bool(select([self._link], [], [], seconds)[0])

    def _send(self, data: bytes) -> None:
        self._link.sendall(_LENGTH.pack(len(data)) + data)

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := os.read(self.fileno(), min(size - len(data), 1 << 20))):
                raise EOFError
            data += piece
        return data

    def _receive(self, limit: int | None = None) -> bytearray:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if limit and size > limit:
            raise ValueError(f"a request of {size} bytes")
        return self._read(size)


class Client(_End):
    """The end that asks."""

    def receive(self) -> Any:
        """Return what root sends next, or raise it if it is an error."""
        try:
            answer = pickle.loads(self._receive())
        except EOFError:
            raise ConnectionResetError("the root process has ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def receive_json(self) -> Any:
        """Return a message of `send_json`. Root may call this on a link to a process that is not root."""
        return json.loads(self._receive(_MAX_REQUEST_BYTES))

    def call(self, name: str, *arguments: object) -> Any:
        self._send(json.dumps([name, *arguments]).encode())
        return self.receive()


class Server(_End):
    """Root's end."""

    def send(self, answer: object) -> None:
        self._send(pickle.dumps(answer))

    def send_json(self, message: object) -> None:
        self._send(json.dumps(message).encode())

    def next_request(self) -> tuple[str, list[Any]]:
        """Raises EOFError if the client has gone, and ValueError or TypeError if it sent no request."""
        name, *arguments = json.loads(self._receive(_MAX_REQUEST_BYTES))
        return str(name), arguments

    def answer(self, handlers: Handlers, name: str, arguments: list[Any]) -> None:
        try:
            result = handlers[name](*arguments)
        except (FencekernelError, OSError) as error:
            result = error
        self.send(result)


def connected_pair() -> tuple[Server, Client]:
    ends = socket.socketpair()
    return Server(ends[0]), Client(ends[1])
