"""Makes an event of each request to the proxy, in place of the connect that the kernel logged for it."""

from collections import deque
from collections.abc import Iterator
from typing import cast

from fencekernel.model.event import Event, EventSource, Outcome, Refusal
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox.proxy.dial import host_of
from fencekernel.sandbox.proxy.server import ProxyRequest

_MAX_WAITING = 8192
# The kernel's clock is coarse, and its records come a little out of order.
_DISORDER = 1.0


class ProxyEvents:
    def __init__(self, listeners: set[str], source: EventSource = "proxy", first_number: int = 0) -> None:
        """`doors` are the addresses at which the proxy, or the name server, listens."""
        self._listeners, self._source = listeners, source
        self._connects: deque[Event] = deque(maxlen=_MAX_WAITING)
        self._requests: list[ProxyRequest] = []
        self._first: Event | None = None
        self._latest = 0.0
        self._count = first_number

    def replaces(self, event: Event) -> bool:
        self._latest = max(self._latest, event.time)
        self._first = self._first or (event if event.kind == "exec" else None)
        if event.kind != "connect" or event.address not in self._listeners:
            return False
        self._connects.append(event)
        return True

    def add(self, request: ProxyRequest) -> None:
        self._requests.append(request)

    def events(self, *, final: bool = False) -> Iterator[Event]:
        """Yield those requests whose own connects have been read."""
        waiting, self._requests = self._requests, []
        for request in sorted(waiting, key=lambda each: each.pid is None):
            fitting = [each for each in self._connects if each.actor.pid == request.pid]
            if not fitting and not final and self._latest < request.time + _DISORDER:
                self._requests.append(request)
                continue
            # A process that left at once was not there to be asked, and is known by its time alone.
            fitting = fitting or [each for each in self._connects if each.time < request.time + _DISORDER]
            if fitting:
                connect = min(fitting, key=lambda each: abs(request.time - each.time))
                self._connects.remove(connect)
                yield self._event(request, connect, connect.time)
            elif self._first:
                yield self._event(request, self._first, request.time)

    def _event(self, request: ProxyRequest, by: Event, time: float) -> Event:
        self._count += 1
        event = Event(
            f"net:{time:.3f}:{self._count}", time, "connect", by.actor, cwd=by.cwd, source=self._source
        )
        event.syscall = "lookup" if self._source == "dns" else "proxy"
        event.outcome, event.address = cast(Outcome, request.outcome), request.address
        if request.outcome == "denied" and request.why:
            event.refusal = Refusal(request.kind, request.why)
        wanted = parse_destination(request.wanted or "")
        if wanted and isinstance(wanted.host, str):
            event.host, event.port = host_of(wanted), wanted.port
        else:
            event.address = request.wanted or by.address
        return event
