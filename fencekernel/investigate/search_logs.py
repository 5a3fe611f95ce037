"""Searches audit logs, and ties each hit to its session and tool call."""

from collections.abc import Sequence
from contextlib import closing
from weakref import WeakKeyDictionary

from fencekernel.analysis.offline import CorrelateSettings, open_logs
from fencekernel.correlate import descriptors
from fencekernel.correlate.coverage import RULES_HINT
from fencekernel.correlate.processes import Process
from fencekernel.investigate.hits import Search, SearchHit
from fencekernel.investigate.scan import MANY_SESSIONS, Scan, run_tracker
from fencekernel.model.attribution import CONFIDENCES, AttributedEvent, OpenDirectories
from fencekernel.model.errors import CannotSeeError, Warn
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Sink
from fencekernel.policy.options import ManifestOptions
from fencekernel.telemetry.audit.files import Progress


class _Hits(Sink):
    def __init__(self, search: Search) -> None:
        self._search, self._agent = search, ""
        self.found: dict[tuple[str | None, str], SearchHit] = {}

    def add(self, event: Event) -> None:
        if self._search.events.admits(event):
            self.found[event.node, event.id] = SearchHit(event)

    def session_started(self, summary: SessionSummary) -> None:
        self._agent = summary.session.agent

    def event(self, attributed: AttributedEvent) -> None:
        event, session = attributed.event, attributed.session
        known = self.found.get((event.node, event.id))
        if known is None or (self._search.sessions and not session.startswith(self._search.sessions)):
            return
        # Of an agent inside another's call, the inner one comes later.
        if known.confidence is None or CONFIDENCES.index(attributed.confidence) >= CONFIDENCES.index(
            known.confidence
        ):
            hit = SearchHit(known.event, session, self._agent, attributed.call_id, attributed.confidence)
            self.found[event.node, event.id] = hit


def search_logs(
    search: Search,
    logs: Sequence[str],
    given: Sequence[str],
    warn: Warn,
    progress: Progress | None = None,
    syslog_tags: Sequence[str] = (),
) -> tuple[list[SearchHit], list[Gap]]:
    """Return the hits, and what the logs could not show. `given` are agents' logs."""
    hits, gaps, wanted = _Hits(search), GapTally(), search.events
    scan = Scan(CorrelateSettings("", logs, None, ManifestOptions()), given, (), [hits], warn)
    runs, directories = run_tracker(gaps), WeakKeyDictionary[Process, OpenDirectories]()
    with closing(open_logs(logs, syslog_tags, progress, sessions=MANY_SESSIONS)) as index:
        for event, process in scan.discovery.read(index, every_open=True):
            if process and event.path is not None:
                if process not in directories:
                    above = directories.get(process.parent) if process.parent else None
                    directories[process] = descriptors.inherited(above or OpenDirectories())
                descriptors.resolve_paths(event, directories[process])
            for completed in runs.take(0, event):
                hits.add(completed)
        if hits.found:
            report = scan.report(index)
            for name in search.sessions:
                if not any(summary.session.id.startswith(name) for summary in report.sessions):
                    warn(f"no session in the log has an id that starts with {name}; pass its agent's log too")
            for gap in report.gaps:
                if gap.kind in ("session-log", "ambiguous", "unseen-session"):
                    gaps.add(gap)
        else:
            _check_coverage(search, scan.discovery.kinds, *index.time_range)
    seen = (gap for gap in (*scan.discovery.gaps, *index.gaps) if gap.time is None or wanted.covers(gap.time))
    found = [
        hit
        for hit in hits.found.values()
        if (hit.session or not search.sessions) and (not search.calls or hit.call in search.calls)
    ]
    return found, [*gaps, *seen]


def _check_coverage(search: Search, kinds: set[str], first: float, last: float) -> None:
    """Raise CannotSeeError if the log could not have had a hit."""
    wanted = search.events
    if message := wanted.why_outside(first, last):
        raise CannotSeeError(message, hint="pass the rotated logs too, as in /var/log/audit/")
    needs = [("open", wanted.paths), ("connect", wanted.addresses), ("exec", wanted.commands)]
    needs += [
        (kind, wanted.kinds)
        for kind in wanted.kinds
        if kind not in ("denial", "other") and kinds.isdisjoint(wanted.kinds)
    ]
    for kind, is_needed in needs:
        if is_needed and kind not in kinds:
            raise CannotSeeError(
                f"the log has no {kind} record at all, so it cannot answer this", hint=RULES_HINT
            )
