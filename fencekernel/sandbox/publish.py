"""Lets programs on the host reach a server inside a run, through ports on the host's loopback."""

import re
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fencekernel.model.errors import InputError, reason_for
from fencekernel.sandbox.helper_process import HelperProcess, Work
from fencekernel.sandbox.proxy.relay import relay
from fencekernel.system import linux

_MAX_CONNECTIONS = 256
_LOOPBACK = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


class PublishedPort(NamedTuple):
    """A port on the host, and the run's port that it leads to."""

    outside: int
    inside: int

    @classmethod
    def parse(cls, text: str) -> "PublishedPort":
        ports = list(map(int, text.split(":"))) if re.fullmatch(r"(?:[0-9]{1,5}:)?[0-9]{1,5}", text) else [0]
        if not all(1024 <= port <= 65535 for port in ports):
            hint = "write --publish 3000, or --publish 8080:3000 for another port on the host"
            raise InputError(f"--publish takes a port from 1024 to 65535, not {text!r}", hint=hint)
        return cls(ports[0], ports[-1])


def _listen(ports: Sequence[PublishedPort]) -> dict[socket.socket, int]:
    listeners = {}
    for outside, inside in ports:
        try:
            listeners[socket.create_server(("127.0.0.1", outside))] = inside
        except OSError as error:
            hint = f"choose another port on the host, as in --publish {outside % 65535 + 1}:{inside}"
            raise InputError(f"cannot publish port {outside}: {reason_for(error)}", hint=hint) from None
        # A browser may try either address for localhost, and a host may have no IPv6.
        with suppress(OSError):
            listeners[socket.create_server(("::1", outside), family=socket.AF_INET6)] = inside
    return listeners


def _serve(listeners: dict[socket.socket, int]) -> None:
    slots = threading.Semaphore(_MAX_CONNECTIONS)

    def forward(client: socket.socket, port: int) -> None:
        with client:
            for family, address in _LOOPBACK:
                with suppress(OSError), socket.socket(family) as server:
                    server.connect((address, port))
                    relay(client, server)
                    break
        slots.release()

    while True:
        for listener in select.select(list(listeners), [], [])[0]:
            with suppress(ConnectionError):
                client = listener.accept()[0]
                slots.acquire()
                threading.Thread(target=forward, args=(client, listeners[listener]), daemon=True).start()


class PortForwarder(HelperProcess):
    """An unprivileged process in the run's network namespace, which holds the host's listening sockets."""

    def __init__(self, ports: Sequence[PublishedPort], network: int) -> None:
        listeners = _listen(ports)

        def prepare() -> Work:
            linux.enter_network(network)
            return lambda _channel: _serve(listeners)

        super().__init__("port forwarder", prepare, [network, *(link.fileno() for link in listeners)])
        for link in listeners:
            link.close()
