"""Counts a run's requests to the proxy, by host, process and tool call."""

import os
from collections import Counter

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.report import RequestCount
from fencekernel.model.sink import Sink

MAX_KINDS = 10_000


class RequestTally(Sink):
    def __init__(self) -> None:
        self._counts: Counter[RequestCount] = Counter()
        self.left_out = 0

    def event(self, attributed: AttributedEvent) -> None:
        event, call = attributed.event, attributed.call
        if event.source != "proxy":
            return
        program = os.path.basename(event.actor.exe or "") or None
        kind = RequestCount(
            event.host,
            event.port,
            event.address,
            event.outcome,
            event.actor.pid,
            program,
            call.id if call else None,
        )
        if kind in self._counts or len(self._counts) < MAX_KINDS:
            self._counts[kind] += 1
        else:
            self.left_out += 1

    def requests(self) -> list[RequestCount]:
        return [kind._replace(times=count) for kind, count in self._counts.items()]
