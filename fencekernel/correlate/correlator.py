"""Turns a stream of events into attributed events, in order and with bounded memory.

Events wait in a short queue first. A child is often logged before its parent's fork, and a subshell
before anything shows whose it is; by the time an event leaves the queue, those records have arrived.
"""

from collections import deque
from collections.abc import Iterator

from fencekernel.correlate.attribute import Attributor
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import Process
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event

LOOKAHEAD = 2048


class Correlator:
    """Queues the events that may belong to one session's families, and attributes them in order."""

    def __init__(self, attributor: Attributor) -> None:
        self.attributor = attributor
        self.families: list[tuple[str | None, Family]] = []
        self._queue: deque[tuple[Event, Process, list[Family]]] = deque()
        self._upcoming: dict[Process, list[Event]] = {}

    def may_be_ours(self, node: str | None, process: Process) -> bool:
        return any(host == node and not family.is_known_outsider(process) for host, family in self.families)

    def forget_host(self, node: str | None) -> None:
        """Drop the families of a host that has restarted."""
        self.families = [(host, family) for host, family in self.families if host != node]

    def add(self, event: Event, process: Process) -> bool:
        """Take in an event that the host's process table has already seen. Return whether it was queued."""
        possible = []
        for host, family in self.families:
            if host == event.node:
                if process is family.root and event.kind == "exec":
                    family.note_marks(event.actor)
                if family.may_include(process):
                    possible.append(family)
        if possible:
            self._queue.append((event, process, possible))
            if event.kind == "exec" and event.argv:
                self._upcoming.setdefault(process, []).append(event)
        return bool(possible)

    def release(self, *, keep: int = 0) -> Iterator[AttributedEvent]:
        """Attribute the queued events, except the last `keep`."""
        while len(self._queue) > keep:
            if attributed := self.attribute_next():
                yield attributed

    def attribute_next(self) -> AttributedEvent | None:
        event, process, possible = self._queue.popleft()
        upcoming = self._upcoming.get(process, [])
        if upcoming and upcoming[0] is event:
            del upcoming[0]
            if not upcoming:
                del self._upcoming[process]
        family = possible[-1]
        if len(possible) > 1:
            family = next((other for other in possible if other.is_descendant(process)), family)
        return self.attributor.attribute(event, process, family, upcoming)
