"""Reads the kernel's tables of TCP sockets: who listens, and which process holds a connection."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

_TCP_LISTEN = b"0A"


def _rows(tables: Iterable[int]) -> Iterator[list[bytes]]:
    """Yield the rows of open /proc/net/tcp and tcp6 files. It uses pread, since threads share them."""
    for table in tables:
        text = b""
        while piece := os.pread(table, 1 << 16, len(text)):
            text += piece
        yield from (row for row in map(bytes.split, text.splitlines()[1:]) if len(row) > 9)


def listening_ports(tables: Iterable[int]) -> set[int]:
    return {int(row[1][-4:], 16) for row in _rows(tables) if row[3] == _TCP_LISTEN}


def hosts_ports() -> set[int]:
    paths = filter(os.path.exists, ("/proc/self/net/tcp", "/proc/self/net/tcp6"))
    tables = [os.open(path, os.O_RDONLY) for path in paths]
    try:
        return listening_ports(tables)
    finally:
        for table in tables:
            os.close(table)


def owner(client: socket.socket, tables: Iterable[int], pids: Callable[[], list[int]]) -> int | None:
    """Return the pid that holds the other end of `client`, or None if the process has gone."""
    with suppress(OSError):
        ends = tuple(b":%04X" % end[1] for end in (client.getpeername(), client.getsockname()))
        inode = next((row[9] for row in _rows(tables) if (row[1][-5:], row[2][-5:]) == ends), b"").decode()
        for pid in sorted(pids(), reverse=True):
            with suppress(OSError):
                for name in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        if os.readlink(f"/proc/{pid}/fd/{name}") == f"socket:[{inode}]":
                            return pid
    return None
