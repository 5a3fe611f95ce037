"""Makes a network namespace with no way out but the sockets that we hold in it."""

import json
import os
import socket
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any, NamedTuple

from fencekernel.sandbox.launch import LaunchError
from fencekernel.system import linux

LOOPBACK = 1
# The kernel passes at most 253 descriptors in one message.
MAX_SOCKETS = 200


class Namespace(NamedTuple):
    descriptor: int
    # Its /proc/net/tcp and tcp6, held open.
    tables: list[int]
    sockets: list[socket.socket]


def listen(routes: Any, host: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    """Call this inside the namespace. An address that it lacks is added to its loopback."""
    address = ip_address(host)
    held = {each.get_attr("IFA_ADDRESS") for each in routes.get_addr()}
    if host not in held and not (address.is_loopback or address.is_unspecified):
        routes.addr("add", index=LOOPBACK, address=host, prefixlen=address.max_prefixlen)
    link = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET, kind)
    # A new IPv6 address cannot be bound at once without this.
    free_bind = 15
    link.setsockopt(socket.IPPROTO_IP, free_bind, 1)
    link.bind((host, port))
    if kind == socket.SOCK_STREAM:
        link.listen(1024)
    return link


def _build(setup_network: Callable[[Any], list[socket.socket]], channel: socket.socket) -> None:
    linux.unshare(linux.CLONE_NEWNET)
    # Its import is slow, which is why all this has a process of its own.
    from pyroute2 import IPRoute

    with IPRoute() as routes:
        routes.link("set", index=LOOPBACK, state="up")
        sockets = setup_network(routes)
    names = [name for name in ("ns/net", "net/tcp", "net/tcp6") if os.path.exists(f"/proc/self/{name}")]
    held = [os.open(f"/proc/self/{name}", os.O_RDONLY) for name in names]
    socket.send_fds(channel, [json.dumps(len(held)).encode()], held + [each.fileno() for each in sockets])


def start_building(setup_network: Callable[[Any], list[socket.socket]]) -> Callable[[], Namespace]:
    """`furnish` runs inside, is given an IPRoute, and returns the sockets to keep. The result waits."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        try:
            _build(setup_network, theirs)
        except BaseException as error:
            theirs.send(json.dumps(str(error)[:1000] or repr(error)).encode())
        finally:
            os._exit(0)
    theirs.close()

    def finish() -> Namespace:
        with ours:
            said, held, _, _ = socket.recv_fds(ours, 1 << 13, MAX_SOCKETS + 3)
        os.waitpid(pid, 0)
        answer = json.loads(said or '"its process died"')
        if isinstance(answer, str):
            raise LaunchError(f"cannot make a network namespace: {answer}")
        for descriptor in held:
            os.set_inheritable(descriptor, False)
        return Namespace(held[0], held[1:answer], [socket.socket(fileno=each) for each in held[answer:]])

    return finish
