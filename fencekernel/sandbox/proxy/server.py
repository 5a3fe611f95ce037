"""Runs the proxy. Root accepts each connection and finds its process; a child, as `nobody`, serves it."""

# The resolver needs this codec, and `nobody` may be unable to read Python's own files.
import encodings.idna  # noqa: F401
import json
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fencekernel.model.event import RefusalKind
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.helper_process import HelperProcess
from fencekernel.sandbox.netns import Namespace
from fencekernel.sandbox.proxy.dial import Dialler
from fencekernel.sandbox.proxy.exchange import Exchange
from fencekernel.sandbox.sockets import owner

MAX_CONNECTIONS = 1024


class ProxyRequest(NamedTuple):
    """What one connection asked for, and what came of it."""

    time: float
    pid: int | None
    outcome: str
    wanted: str | None
    address: str | None
    why: str | None
    kind: RefusalKind = "protocol"


def _serve(channel: socket.socket, dialler: Dialler) -> None:
    slots = threading.Semaphore(MAX_CONNECTIONS)

    def exchange(client: socket.socket, ticket: dict[str, Any], forwarded: Destination | None) -> None:
        def report(result: dict[str, Any]) -> None:
            channel.send(json.dumps(ticket | result).encode())

        try:
            Exchange(client, dialler, report).serve(forwarded)
        finally:
            slots.release()

    while slots.acquire():
        message, descriptors, _, _ = socket.recv_fds(channel, 4096, 1)
        if not descriptors:
            return
        ticket = json.loads(message)
        forwarded = parse_destination(ticket.pop("forwarded") or "")
        arguments = (socket.socket(fileno=descriptors[0]), ticket, forwarded)
        threading.Thread(target=exchange, args=arguments, daemon=True).start()


class Proxy(HelperProcess):
    """The proxy's unprivileged process, and the root thread that hands it connections."""

    def __init__(self, dialler: Dialler) -> None:
        super().__init__("proxy", lambda: lambda channel: _serve(channel, dialler))
        self._pending: dict[float, ProxyRequest] = {}

    def start_accepting(self, namespace: Namespace, forwards: list[str | None], cgroup: Cgroup) -> None:
        """Accept in a thread. `forwards` has each socket's destination, or None for the proxy's own port."""
        listeners = {link.fileno(): (link, to) for link, to in zip(namespace.sockets, forwards, strict=True)}

        def accept_forever() -> None:
            poller = select.poll()
            for descriptor in listeners:
                poller.register(descriptor, select.POLLIN)
            while True:
                for listener, to in (listeners[descriptor] for descriptor, _ in poller.poll()):
                    with suppress(OSError), listener.accept()[0] as client:
                        ticket = {"time": time.time(), "pid": owner(client, namespace.tables, cgroup.pids)}
                        message = json.dumps(ticket | {"forwarded": to}).encode()
                        socket.send_fds(self.channel, [message], [client.fileno()])

        threading.Thread(target=accept_forever, daemon=True).start()

    def requests(self, *, final: bool = False) -> Iterator[ProxyRequest]:
        """Yield the requests that have an outcome, and if `final` also those still being dialled."""
        for request in (ProxyRequest(**message) for message in self.messages()):
            self._pending[request.time] = request
            if request.outcome != "pending":
                yield self._pending.pop(request.time)
        while final and self._pending:
            yield self._pending.popitem()[1]
