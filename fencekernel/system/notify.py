"""Tells systemd that a `Type=notify` service is ready."""

import os
import socket
from contextlib import suppress


def notify_ready(status: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(5)
            link.sendto(f"READY=1\nSTATUS={status}".encode(), address.replace("@", "\0", address[0] == "@"))
