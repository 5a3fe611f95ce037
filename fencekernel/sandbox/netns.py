"""Creates a network namespace whose only way out is the sockets that the launcher holds in it."""

import fcntl
import os
import socket
import struct
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any, NamedTuple

from fencekernel.sandbox.namespace_builder import DescriptorGroups, start_in_child
from fencekernel.system import linux

LOOPBACK = 1
# The kernel passes at most 253 descriptors in one message.
MAX_SOCKETS = 200
_IP_FREEBIND, _SET_INTERFACE_FLAGS, _IS_UP = 15, 0x8914, 1


class Namespace(NamedTuple):
    """An open network namespace, and the sockets that listen in it."""

    descriptor: int
    # Its /proc/net/tcp and tcp6, held open.
    tables: list[int]
    sockets: list[socket.socket]


def routing() -> Any:
    """Return pyroute2's handle on addresses and routes. Its import is slow, and most runs do without it."""
    from pyroute2 import IPRoute

    return IPRoute()


def listen(host: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    """Return a bound socket, adding its address to the loopback if needed. Call it inside the namespace."""
    address = ip_address(host)
    if not (address.is_loopback or address.is_unspecified):
        with routing() as routes:
            if host not in {entry.get_attr("IFA_ADDRESS") for entry in routes.get_addr()}:
                routes.addr("add", index=LOOPBACK, address=host, prefixlen=address.max_prefixlen)
    link = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET, kind)
    # A new IPv6 address cannot be bound at once without this.
    link.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    link.bind((host, port))
    if kind == socket.SOCK_STREAM:
        link.listen(1024)
    return link


def _build(setup_network: Callable[[], list[socket.socket]]) -> DescriptorGroups:
    linux.unshare(linux.CLONE_NEWNET)
    with socket.socket() as link:
        fcntl.ioctl(link, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _IS_UP))
    sockets = setup_network()
    names = [name for name in ("ns/net", "net/tcp", "net/tcp6") if os.path.exists(f"/proc/self/{name}")]
    held = [os.open(f"/proc/self/{name}", os.O_RDONLY) for name in names]
    return [held, [link.detach() for link in sockets]]


def start_building(setup_network: Callable[[], list[socket.socket]]) -> Callable[[], Namespace]:
    """Build the namespace in a child process, and return a function that waits for it.

    `setup_network` runs inside the namespace, and returns the sockets to keep.
    """
    wait = start_in_child("a network namespace", lambda: _build(setup_network))

    def finish() -> Namespace:
        (descriptor, *tables), listeners = wait()
        return Namespace(descriptor, tables, [socket.socket(fileno=listener) for listener in listeners])

    return finish
