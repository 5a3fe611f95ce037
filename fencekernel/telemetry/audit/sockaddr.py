"""Writes a `struct sockaddr` as text."""

import socket
from typing import Literal

from fencekernel.text.display import from_bytes

_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_MAPPED_PREFIX = bytes(10) + b"\xff\xff"


def format_address(data: bytes, byte_order: Literal["little", "big"] | None) -> str:
    """Return the address as text. Without the logging host's `byte_order`, infer it from the family."""
    if len(data) < 2:
        return f"malformed:{data.hex()}"
    order = byte_order or ("big" if data[0] == 0 else "little")
    family = int.from_bytes(data[:2], order)
    port = int.from_bytes(data[2:4], "big")
    if family == _UNIX:
        if data[2:3] == b"\0":
            return "unix:@" + from_bytes(data[3:]).replace("\0", "\\x00")
        name = from_bytes(data[2:].partition(b"\0")[0])
        # A file may be called "@x" too, and must not pass for an abstract name.
        return f"unix:./{name}" if name.startswith("@") else f"unix:{name}"
    if family == _INET and len(data) >= 8:
        return f"{socket.inet_ntoa(data[4:8])}:{port}"
    if family == _INET6 and len(data) >= 24:
        if data[8:20] == _MAPPED_PREFIX:
            return f"{socket.inet_ntoa(data[20:24])}:{port}"
        scope = int.from_bytes(data[24:28], order) if len(data) >= 28 else 0
        return f"[{socket.inet_ntop(socket.AF_INET6, data[8:24])}{f'%{scope}' if scope else ''}]:{port}"
    if family == _NETLINK and len(data) >= 12:
        return f"netlink:{int.from_bytes(data[4:8], order)}"
    if family in (_INET, _INET6, _NETLINK):
        return f"malformed:{data.hex()}"
    return f"family:{family}" if family else "unspec:"
