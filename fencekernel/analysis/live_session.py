"""One session as it happens: its events wait briefly for its log, and are then attributed and judged."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakSet

from fencekernel.correlate.attribute import Attributor
from fencekernel.correlate.calls import MAX_SKEW_SECONDS, CallIndex
from fencekernel.correlate.correlator import LOOKAHEAD, Correlator
from fencekernel.correlate.coverage import Coverage
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import Process
from fencekernel.detect.context import Context
from fencekernel.detect.detector import Detector
from fencekernel.detect.sigma.load import RuleSet
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.report import AgentProcess, SessionSummary
from fencekernel.model.session import ToolCall
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit.gaps import gap_in

# The least that an event waits, here and before it is given to a session, for the records that explain it.
SETTLE_SECONDS = 0.75
_MAX_FOLLOWED_PROCESSES = 4096
_MAX_LAG_SECONDS = 30.0


@dataclass(slots=True, eq=False)
class QueuedEvent:
    position: int
    arrived: float
    event: Event
    process: Process
    # How many processes its host's table had seen.
    order: int
    # The agents, with a log, whose sessions have claimed it.
    agents: tuple[Process, ...] = ()
    is_reported_by_a_tree: bool = False


class News(NamedTuple):
    watch: "LiveSession"
    item: AttributedEvent | Finding | Gap
    # The event that brought it, if one did.
    entry: QueuedEvent | None = None


class LiveSession:
    def __init__(self, context: Context, rules: RuleSet, *, hold: float, position: int) -> None:
        self.session, self.context = context.session, context
        self.calls = CallIndex(self.session)
        self.attributor = Attributor(self.calls, is_live=True)
        self.attributor.home = context.home
        self.correlator = Correlator(self.attributor)
        self.detector = Detector(rules, context)
        self.coverage = Coverage(self.session, (0, float("inf")))
        self.summary = SessionSummary(self.session, [], context.home, self.coverage.confidences)
        # Where the log must be read from, to know all that is known of this session.
        self.first_position = position
        self.held: deque[QueuedEvent] = deque()
        # Nothing is judged before this time: a tree waits to see whether a log turns up for it.
        self.not_before = 0.0
        self.last_arrival = 0.0
        self._gaps = GapTally()
        self._hold = hold
        self._processes: dict[Process, Family] = {}
        self._vanished: dict[Process, float] = {}
        self._shells: WeakSet[Process] = WeakSet()
        self._checked_calls: set[str] = set()
        self._has_used_io_uring = False

    def add_family(self, family: Family, agent: AgentProcess) -> None:
        self.correlator.families.append((agent.node, family))
        self.summary.processes.append(agent)
        self._processes[family.root] = family

    def note_gap(self, gap: Gap) -> None:
        self.coverage.add_gap(gap)
        self._gaps.add(gap)

    def take_gaps(self) -> list[Gap]:
        """Return the host's gaps since the last time, but for those that came after the session's end."""
        gaps, self._gaps = self._gaps, GapTally()
        self.prune()
        last = self.held[-1].event.time if self.held else self.coverage.last_time
        # A loss is noticed only at the next event, however much later that is.
        return [gap for gap in gaps if self._processes or gap.kind == "lost" or (gap.time or 0) <= last]

    def end_host(self, node: str | None) -> None:
        """The host has restarted."""
        ended = self.families_on(node)
        self.correlator.families = [each for each in self.correlator.families if each[1] not in ended]
        self._processes = {
            process: family for process, family in self._processes.items() if family not in ended
        }

    def families_on(self, node: str | None) -> list[Family]:
        return [family for host, family in self.correlator.families if host == node]

    def claimant(self, entry: QueuedEvent) -> Family | None:
        """The family that is sure enough of the entry's process for no other session to be opened for it."""
        families = self.families_on(entry.event.node)
        return next((each for each in families if each.claims(entry.process, self.session.cwd)), None)

    def fit(self, entry: QueuedEvent) -> tuple[bool, bool, bool, float]:
        """How well the entry fits here, against another session of the same process. The greater wins."""
        event, process = entry.event, entry.process
        return (
            any(each in self._shells for each in (process, *process.ancestors())),
            self._starts_a_call(event),
            (self.session.start or 0) <= event.time + SETTLE_SECONDS,
            self.session.end or 0,
        )

    def _starts_a_call(self, event: Event) -> bool:
        return event.kind == "exec" and any(each.call.ran for each in self.calls.match_command(event))

    def offer(self, entry: QueuedEvent, family: Family | None, now: float) -> None:
        if not self.correlator.add(entry.event, entry.process):
            return
        self.held.append(entry)
        if family is None:
            return
        self.last_arrival = now
        if self.session.calls and self._starts_a_call(entry.event):
            self._shells.add(entry.process)
        if len(self._processes) < _MAX_FOLLOWED_PROCESSES:
            self._processes[entry.process] = family
            # A child that has done nothing yet keeps the session open too.
            if entry.event.kind == "fork" and (child := family.table.by_pid.get(entry.event.result or 0)):
                self._processes[child] = family

    def refresh(self) -> None:
        """The session's log has grown."""
        self.calls.refresh()
        self.context.refresh()
        self.attributor.bind_late()

    def notice_deaths(self, read_until: float) -> None:
        """A process that a signal killed leaves no audit record, so ask /proc. Its last events may lag."""
        now = time.time()
        self._vanished = {
            process: self._vanished.get(process, now)
            for process in self._processes
            if not procfs.is_alive(process.pid)
        }
        for process, since in self._vanished.items():
            if read_until > since or now - since > _MAX_LAG_SECONDS:
                del self._processes[process]

    def prune(self) -> None:
        """Forget the processes that have ended."""
        self._processes = {
            process: family
            for process, family in self._processes.items()
            if not process.exited and family.table.by_pid.get(process.pid) is process
        }
        if not self._processes:
            # No log will turn up for a tree that has ended.
            self.not_before = min(self.not_before, self.last_arrival + self._hold / 2)

    def has(self, process: Process) -> bool:
        return process in self._processes

    @property
    def has_processes(self) -> bool:
        return bool(self._processes)

    @property
    def has_agent(self) -> bool:
        return any(family.root in self._processes for _, family in self.correlator.families)

    @property
    def current_call(self) -> ToolCall | None:
        return next(
            (call for call in reversed(self.session.calls.values()) if call.status == "unfinished"), None
        )

    def _awaits_log(self, event: Event) -> bool:
        """Whether a call that is not in the log yet could explain the event."""
        if not self.session.has_log:
            return False
        if event.kind == "exec" and self.attributor.is_tool_shell(event):
            return not self._starts_a_call(event)
        is_logged_past = (self.session.end or 0) > event.time
        return not is_logged_past and self.current_call is None

    def release(self, now: float, *, hurry: bool = False, final: bool = False) -> Iterator[News]:
        while self.held:
            entry = self.held[0]
            waited = now - entry.arrived
            has_moved = bool(entry.agents) and not self.session.has_log
            if not (final or hurry or has_moved) and (
                now < self.not_before
                or (waited < 2 * SETTLE_SECONDS and len(self.held) <= LOOKAHEAD)
                or (waited < self._hold and self._awaits_log(entry.event))
            ):
                return
            self.held.popleft()
            attributed = self.correlator.judge_next()
            if attributed is None or has_moved or procfs.is_from_proc(entry.event):
                continue
            if not self.session.has_log:
                entry.is_reported_by_a_tree = True
                self.session.cover(entry.event.time)
            yield from (News(self, item, entry) for item in self._judge(attributed))

    def _judge(self, attributed: AttributedEvent) -> Iterator[AttributedEvent | Finding | Gap]:
        self.coverage.count(attributed)
        self.summary.events_by_call[attributed.call.id if attributed.call else None] += 1
        findings = self.detector.feed(attributed)
        yield attributed
        yield from findings
        gap = (
            gap_in(attributed.event) if attributed.event.kind == "other" or attributed.event.record else None
        )
        if gap and gap.kind == "io_uring" and not self._has_used_io_uring:
            self._has_used_io_uring = True
            yield replace(gap, session=self.session.id)

    def untraced(self, latest: float, *, final: bool = False) -> Iterator[News]:
        """Report the calls whose commands would have been seen by the time `latest`, and were not."""
        if self.held:
            latest = self.held[0].event.time
        self.coverage.log_range = (0, latest)
        calls = [
            call
            for call in self.coverage.untraced(self.attributor.shells.keys() | self._checked_calls)
            if final or (call.end or call.start) + MAX_SKEW_SECONDS < latest
        ]
        self._checked_calls.update(call.id for call in calls)
        findings = self.detector.finish(calls) if final else self.detector.report_untraced(calls)
        return (News(self, finding) for finding in findings)
