"""The proxy's two halves. Root accepts each connection and notes whose it is; `nobody` does the talking."""

import encodings.idna
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fencekernel.confine.cgroup import Cgroup
from fencekernel.confine.helper import Helper
from fencekernel.confine.namespace import Namespace
from fencekernel.confine.proxy.dial import Dialler
from fencekernel.confine.proxy.exchange import Exchange
from fencekernel.policy.network import Destination, parse_destination

MOST_CONNECTIONS = 1024
# The resolver needs it, and once we are `nobody` Python's own files may be closed to us.
_PRELOADED = (encodings.idna,)


class Request(NamedTuple):
    """What one connection asked for, and what came of it."""

    time: float
    pid: int | None
    outcome: str
    wanted: str | None
    address: str | None
    why: str | None


def _serve(channel: socket.socket, dialler: Dialler) -> None:
    room = threading.Semaphore(MOST_CONNECTIONS)

    def exchange(client: socket.socket, ticket: dict[str, Any], forwarded: Destination | None) -> None:
        def report(result: dict[str, Any]) -> None:
            channel.send(json.dumps(ticket | result).encode())

        try:
            Exchange(client, dialler, report).serve(forwarded)
        finally:
            room.release()

    while room.acquire():
        said, given, _, _ = socket.recv_fds(channel, 4096, 1)
        if not given:
            return
        ticket = json.loads(said)
        forwarded = parse_destination(ticket.pop("forwarded") or "")
        arguments = (socket.socket(fileno=given[0]), ticket, forwarded)
        threading.Thread(target=exchange, args=arguments, daemon=True).start()


class Proxy(Helper):
    def __init__(self, dialler: Dialler) -> None:
        super().__init__("proxy", lambda: lambda channel: _serve(channel, dialler))

    def open_doors(self, namespace: Namespace, forwards: list[str | None], cgroup: Cgroup) -> None:
        """`forwards` says where each of the namespace's sockets leads; None is the proxy's own."""
        doors = {link.fileno(): (link, to) for link, to in zip(namespace.sockets, forwards, strict=True)}

        def admit() -> None:
            waiting = select.poll()
            for descriptor in doors:
                waiting.register(descriptor, select.POLLIN)
            while True:
                for door, to in (doors[descriptor] for descriptor, _ in waiting.poll()):
                    with suppress(OSError), door.accept()[0] as client:
                        ticket = {"time": time.time(), "pid": _owner(client, namespace, cgroup.pids)}
                        message = json.dumps(ticket | {"forwarded": to}).encode()
                        socket.send_fds(self.channel, [message], [client.fileno()])

        threading.Thread(target=admit, daemon=True).start()

    def requests(self) -> Iterator[Request]:
        return (Request(**each) for each in self.messages())


def _owner(client: socket.socket, namespace: Namespace, pids: Callable[[], list[int]]) -> int | None:
    """Return the process that holds the other end, if it is still there."""
    with suppress(OSError):
        ends = tuple(b":%04X" % each[1] for each in (client.getpeername(), client.getsockname()))
        rows = (line.split() for table in namespace.tables for line in _lines(table) if ends[0] in line)
        inode = next((row[9] for row in rows if (row[1][-5:], row[2][-5:]) == ends), b"").decode()
        for pid in sorted(pids(), reverse=True):
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        if os.readlink(f"/proc/{pid}/fd/{name}") == f"socket:[{inode}]":
                            return pid
    return None


def _lines(table: int) -> list[bytes]:
    os.lseek(table, 0, os.SEEK_SET)
    return b"".join(iter(lambda: os.read(table, 1 << 16), b"")).splitlines()
