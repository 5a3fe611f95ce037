"""Counts a run's requests to the proxy, by host, process and tool call."""

import os
from collections import Counter

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.report import RequestCount
from fencekernel.model.sink import Sink

_MAX_DISTINCT = 10_000


class RequestTally(Sink):
    """A sink that counts equal proxy requests together."""

    def __init__(self) -> None:
        self._counts: Counter[RequestCount] = Counter()
        self.left_out = 0

    def event(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        if event.source != "proxy":
            return
        program = os.path.basename(event.actor.exe or "") or None
        key = RequestCount(
            event.host, event.port, event.address, event.outcome, event.actor.pid, program, attributed.call_id
        )
        if key in self._counts or len(self._counts) < _MAX_DISTINCT:
            self._counts[key] += 1
        else:
            self.left_out += 1

    def requests(self) -> list[RequestCount]:
        return [key._replace(times=count) for key, count in self._counts.items()]
