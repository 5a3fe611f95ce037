"""Talks to systemd: journal entries in its native protocol, and the notice that a service is ready."""

import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress

JOURNAL_SOCKET = "/run/systemd/journal/socket"
PRIORITIES = {"critical": 2, "high": 3, "medium": 4, "gap": 4, "low": 5, "info": 6}
# An entry must fit one datagram, and a socket's default buffer is about 200 kB.
MAX_VALUE_BYTES = 32_000


def journal_entry(message: str, priority: int, fields: Mapping[str, object]) -> bytes:
    """Each of `fields` is named FENCEKERNEL_ and its key in capitals."""
    named = {"MESSAGE": message, "PRIORITY": priority, "SYSLOG_IDENTIFIER": "fencekernel"}
    named |= {f"FENCEKERNEL_{key.upper()}": value for key, value in fields.items() if value is not None}
    data = b""
    for name, value in named.items():
        text = str(value).encode(errors="backslashreplace")[:MAX_VALUE_BYTES]
        # With its length given, a value's line break cannot begin another field.
        data += b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(text)), text)
    return data


def send_to_journal(data: bytes) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.settimeout(10)
        link.sendto(data, JOURNAL_SOCKET)


def notify_ready(status: str) -> None:
    """Tell systemd that a `Type=notify` service is ready."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(5)
            link.sendto(f"READY=1\nSTATUS={status}".encode(), address.replace("@", "\0", address[0] == "@"))
