"""Makes an event of each request to the proxy, in place of the connect that the kernel logged for it."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, cast

from fencekernel.model.event import Event, EventSource, Outcome, Refusal, RefusalKind
from fencekernel.policy.network import parse_destination

_MAX_WAITING = 8192
# The kernel's clock is coarse, and its records come a little out of order.
_MAX_SKEW_SECONDS = 1.0


class ProxyRequest(NamedTuple):
    """What one connection asked for, and what came of it."""

    time: float
    pid: int | None
    outcome: str
    wanted: str | None
    address: str | None
    why: str | None
    kind: RefusalKind = "protocol"
    # When the grant that let it through was given, if one did.
    allowed_at: float | None = None


class ProxyEvents:
    """Pairs requests with the kernel's connects to `listeners`, the proxy's or name server's addresses."""

    def __init__(self, listeners: set[str], source: EventSource = "proxy", first_number: int = 0) -> None:
        self._listeners, self._source = listeners, source
        self._connects: deque[Event] = deque(maxlen=_MAX_WAITING)
        self._requests: list[ProxyRequest] = []
        self._first_exec: Event | None = None
        self._latest = 0.0
        self._count = first_number

    def replaces(self, event: Event) -> bool:
        self._latest = max(self._latest, event.time)
        if self._first_exec is None and event.kind == "exec":
            self._first_exec = event
        if event.kind != "connect" or event.address not in self._listeners:
            return False
        self._connects.append(event)
        return True

    def add(self, request: ProxyRequest) -> None:
        self._requests.append(request)

    def events(self, *, final: bool = False) -> Iterator[Event]:
        """Yield those requests whose own connects have been read."""
        waiting, self._requests = self._requests, []
        for request in sorted(waiting, key=lambda request: request.pid is None):
            cutoff = request.time + _MAX_SKEW_SECONDS
            candidates = [event for event in self._connects if event.actor.pid == request.pid]
            if not candidates and not final and self._latest < cutoff:
                self._requests.append(request)
                continue
            # A process that exited before its pid was looked up is matched by time alone.
            candidates = candidates or [event for event in self._connects if event.time < cutoff]
            if candidates:
                connect = min(candidates, key=lambda event: abs(request.time - event.time))
                self._connects.remove(connect)
                yield self._event(request, connect, connect.time)
            elif self._first_exec:
                yield self._event(request, self._first_exec, request.time)

    def _event(self, request: ProxyRequest, cause: Event, time: float) -> Event:
        self._count, time = self._count + 1, max(time, request.allowed_at or 0)
        event_id = f"net:{time:.3f}:{self._count}"
        event = Event(event_id, time, "connect", cause.actor, cwd=cause.cwd, source=self._source)
        event.syscall = "lookup" if self._source == "dns" else "proxy"
        event.outcome, event.address = cast(Outcome, request.outcome), request.address
        if request.outcome == "denied" and request.why:
            event.refusal = Refusal(request.kind, request.why)
        wanted = parse_destination(request.wanted or "")
        if wanted and isinstance(wanted.host, str):
            event.host, event.port = wanted.host, wanted.port
        else:
            event.address = request.wanted or cause.address
        return event
