"""Moves bytes between two sockets inside the kernel."""

import fcntl
import os
import socket
import threading
from contextlib import suppress

_PIPE_BYTES = 1 << 20
_DEFAULT_PIPE_BYTES = 1 << 16


def pump(source: socket.socket, sink: socket.socket) -> None:
    """Copy `source` to `sink` until it ends. Both sockets must be blocking."""
    reader, writer = os.pipe()
    moved = 0
    try:
        while count := os.splice(source.fileno(), writer, _PIPE_BYTES):
            # A user's pipes share a small quota, so only a busy connection gets a large one.
            if moved <= _DEFAULT_PIPE_BYTES < moved + count:
                with suppress(OSError):
                    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            moved += count
            while count:
                count -= os.splice(reader, sink.fileno(), count)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        hang_up(source, sink)
    finally:
        os.close(reader)
        os.close(writer)


def hang_up(*links: socket.socket) -> None:
    for link in links:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def relay(client: socket.socket, server: socket.socket) -> None:
    for link in (client, server):
        link.settimeout(None)
    outward = threading.Thread(target=pump, args=(client, server), daemon=True)
    outward.start()
    pump(server, client)
    outward.join()
