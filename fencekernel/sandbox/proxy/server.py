"""Runs the proxy. Root accepts each connection and finds its process; a child, as `nobody`, serves it."""

# The resolver needs this codec, and `nobody` may be unable to read Python's own files.
import encodings.idna  # noqa: F401
import json
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from fencekernel.model.json_values import JsonObject
from fencekernel.policy.model import Policy
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.control_link import ControlLink
from fencekernel.sandbox.helper_process import HelperProcess
from fencekernel.sandbox.netns import Namespace
from fencekernel.sandbox.proxy.dial import Dialler
from fencekernel.sandbox.proxy.exchange import Exchange
from fencekernel.sandbox.proxy.services import KeyRoute
from fencekernel.sandbox.sockets import owner
from fencekernel.system.channel import Channel

MAX_CONNECTIONS = 1024
HOLD_SECONDS = 60


class _Server:
    def __init__(self, dialler: Dialler, routes: Sequence[KeyRoute], control: Channel, run: str) -> None:
        self._dialler, self._routes, self._control, self._run = dialler, routes, ControlLink(control), run
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._open: set[Exchange] = set()

    def serve(self, channel: socket.socket) -> None:
        self._control.start(self._use)
        while self._slots.acquire():
            message, descriptors, _, _ = socket.recv_fds(channel, 4096, 1)
            if not descriptors:
                return
            arguments = (socket.socket(fileno=descriptors[0]), json.loads(message))
            threading.Thread(target=self._exchange, args=arguments, daemon=True).start()

    def _use(self, policy: Policy) -> None:
        self._dialler.policy = policy
        for exchange in self._open.copy():
            exchange.end_if_refused()

    def _exchange(self, client: socket.socket, ticket: JsonObject) -> None:
        forwarded = parse_destination(ticket.pop("forwarded") or "")

        def report(result: JsonObject) -> None:
            self._control.tell({"type": "request"} | ticket | result)

        def ask(target: str) -> bool:
            return self._control.ask(
                {"action": "connect", "target": target, "pid": ticket["pid"]}, HOLD_SECONDS
            )

        exchange = Exchange(client, self._dialler, report, self._routes, ask, self._run)
        self._open.add(exchange)
        try:
            exchange.serve(forwarded)
        finally:
            self._open.discard(exchange)
            self._slots.release()


class Proxy(HelperProcess):
    """The proxy's unprivileged process, and the root thread that hands it connections."""

    def __init__(self, dialler: Dialler, routes: Sequence[KeyRoute], control: Channel, run: str) -> None:
        super().__init__("proxy", lambda: _Server(dialler, routes, control, run).serve, [control.fileno()])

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
