"""Follows one run from the process that analyses it, until its result is complete. It needs no root."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fencekernel.model.errors import Warn
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report
from fencekernel.run.analysis import RunAnalysis
from fencekernel.run.network import RunNetwork
from fencekernel.sandbox.audit_source import RunSource
from fencekernel.sandbox.run_events import RunEvents
from fencekernel.sandbox.supervisor.process import Supervisor
from fencekernel.system.requests import Client

# Each look costs as much as a few events do, and nothing is analysed sooner than a second after it happens.
_IDLE_SECONDS = 0.25


class Ending(NamedTuple):
    """How the command ended, and how many processes it left running."""

    status: int
    stopped: int


def watched_descriptors(source: RunSource, network: RunNetwork | None, supervisor: Supervisor) -> list[int]:
    held = [source.descriptor, supervisor.channel.fileno()]
    return held + ([network.proxy.channel.fileno(), *network.namespace.tables] if network else [])


class RunWatcher:
    """Feeds the analysis with the kernel's events and the proxy's requests."""

    def __init__(
        self, analysis: RunAnalysis, source: RunSource, network: RunNetwork | None, supervisor: Supervisor
    ) -> None:
        self._analysis, self._source, self._network, self._supervisor = analysis, source, network, supervisor
        self._events = RunEvents(analysis.history, network.is_host_port if network else None)

    def watch(self, root: Client, warn: Warn) -> tuple[Ending, Report]:
        """Root sends the command's pid when it has started, and an `Ending` when its processes are gone."""
        analysis, source = self._analysis, self._source
        source.launched.add(root.receive())
        while not root.is_ready(_IDLE_SECONDS if source.is_idle else 0):
            analysis.take(self._marked(source.items()))
            analysis.poll()
        ending: Ending = root.receive()
        analysis.take(self._marked(source.rest(root)))
        analysis.take(self._events.rest())
        for warning in self._supervisor.finish(changed_files=analysis.changed_files):
            warn(warning)
        if self._supervisor.has_died:
            message = "the supervisor died, and no connection could be made after that"
            analysis.take([Gap("proxy", message, time=time.time())])
        if self._network and not list(self._network.proxy.messages()) and self._network.proxy.has_died:
            message = "the proxy died, and nothing could be reached after that"
            analysis.take([Gap("proxy", message, time=time.time())])
        report = analysis.finish()
        if analysis.denials.wants_own_sandbox:
            advice = analysis.denials.sandbox_advice
            warn(f"a program's own sandbox could not start without a user namespace: {advice}")
        return ending, report

    def _marked(self, items: Iterable[Event | Gap]) -> Iterator[Event | Gap]:
        for item in items:
            yield from [item] if isinstance(item, Gap) else self._events.take(item)
        yield from self._events.requests()
