"""Routes each live event to its sessions: those with a log, or else the watched process tree it is in."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from fencekernel.agents.behaviour import agent_running
from fencekernel.agents.logs.follow import FollowedSession
from fencekernel.analysis.agent_finder import AgentFinder
from fencekernel.analysis.live_session import SETTLE_SECONDS, LiveSession, QueuedEvent
from fencekernel.analysis.run_summary import RunSummary
from fencekernel.correlate.calls import OPEN_END
from fencekernel.correlate.correlator import LOOKAHEAD
from fencekernel.correlate.locate import Location, ProcessTables
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import Process
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.report import AgentProcess
from fencekernel.model.session import Session
from fencekernel.model.sink import Sink
from fencekernel.policy.history import PolicyHistory
from fencekernel.telemetry.audit.fields import profile_among

# How long a known agent may take to begin its log, before its tree becomes a session of its own.
LOG_GRACE = 30.0
MAX_REMEMBERED = 16_384
MAX_HELD = 16_384
_MAX_GAPS = 256


@dataclass
class WatchConfig:
    """What to watch, and the rules to apply. A reload changes it in place."""

    detection: DetectionConfig
    # Makes a session's context from its agent's first event, and the home that its log is in, if any.
    context_for: Callable[[Session, Event, str | None], Context]
    profiles: set[str] = field(default_factory=set)
    pid: int | None = None
    follows_logs: bool = False
    hold: float = 10.0
    log_grace: float = LOG_GRACE
    # The profiles of the runs in progress, which come and go with their own audit rules.
    runs: set[str] = field(default_factory=set)
    # Ties a new session's context to the changes of its policy, given its first event, and returns those.
    history_for: Callable[[Context, Event], PolicyHistory | None] = lambda *_: None
    # Given a new tree's name and log position, returns that name or the one that it had before a restart.
    name_for: Callable[[str, int], str] = lambda name, _: name
    # Whether advice may open this host's programs, which the service's own profile does not allow.
    tries_runtimes: bool = False


class _QueuedGap(NamedTuple):
    position: int
    arrived: float
    gap: Gap


class Dispatcher:
    """Routes a host's live events to the sessions that they belong to, and opens sessions as they appear."""

    def __init__(
        self,
        config: WatchConfig,
        sinks_for: Callable[[LiveSession], Sequence[Sink]],
        on_gap: Callable[[Gap, int], None],
    ) -> None:
        """`on_gap` is given each gap of the whole host, with its position in the log."""
        self.config, self._sinks_for, self._on_gap = config, sinks_for, on_gap
        self.sessions: list[LiveSession] = []
        self.finders: dict[FollowedSession, AgentFinder] = {}
        self.first_time: float | None = None
        # The time of the latest event that was taken in, that was queued, and that was dispatched.
        self.latest_time = self.queued_time = self.dispatched_time = 0.0
        self.are_forks_logged = False
        self._tables = ProcessTables()
        self._settling: deque[QueuedEvent | _QueuedGap] = deque()
        self._running: list[QueuedEvent] = []
        self._past: deque[QueuedEvent] = deque(maxlen=MAX_REMEMBERED)
        self._gaps: deque[Gap] = deque(maxlen=_MAX_GAPS)
        self._active_finders: tuple[int, list[AgentFinder]] | None = None
        self._is_pid_found = False

    @property
    def unfinished(self) -> int | None:
        """The position of the oldest event that has not been analysed."""
        heads = [live.held[0].position for live in self.sessions if live.held]
        if self._settling:
            heads.append(self._settling[0].position)
        return min(heads, default=None)

    def oldest_needed(self, default: int) -> int:
        """Return the log position from which a restart would have to read to rebuild the current state."""
        unclaimed = [self._past[0].position] if self._past and self.config.follows_logs else []
        return min([live.first_position for live in self.sessions] + unclaimed, default=default)

    def take(self, position: int, item: Event | Gap, now: float) -> None:
        if isinstance(item, Gap):
            if item.kind == "reboot":
                self._tables.pop(item.node, None)
            if item.kind != "io_uring":
                self._settling.append(_QueuedGap(position, now, item))
            return
        table = self._tables[item.node]
        if process := table.observe(item):
            self._settling.append(QueuedEvent(position, now, item, process, table.order))
            if item.source != "proc":
                self.queued_time = max(self.queued_time, item.time)
            self.are_forks_logged |= item.kind in ("fork", "exit") or item.syscall in ("clone", "clone3")
        if item.source != "proc":
            self.first_time = self.first_time or item.time
            self.latest_time = max(self.latest_time, item.time)

    def notice(self, followed: FollowedSession) -> None:
        """Take account of a session that is new, or whose log has grown."""
        if followed not in self.finders:
            self.finders[followed] = AgentFinder(followed, self.config.pid)
        finder = self.finders[followed]
        finder.refresh(self._recent(finder))
        self._active_finders = None

    def _recent(self, finder: AgentFinder) -> Iterator[QueuedEvent]:
        """Yield the past entries that a new call could explain. Few sessions need to ask."""
        if not self.latest_time or finder.covers(self.latest_time):
            yield from self._running
        since = self.latest_time - OPEN_END - self.config.hold
        recent = list(takewhile(lambda entry: entry.event.time >= since, reversed(self._past)))
        yield from (entry for entry in reversed(recent) if finder.covers(entry.event.time))

    def release(self, now: float, *, final: bool = False) -> None:
        """Dispatch the events that have settled, and have each session analyse those that it can."""
        settling = self._settling
        while settling:
            first = settling[0]
            if not final and now - first.arrived < SETTLE_SECONDS and len(settling) <= LOOKAHEAD:
                break
            settling.popleft()
            if isinstance(first, QueuedEvent):
                self._dispatch(first, now)
            else:
                self.spread(first.gap)
                self._on_gap(first.gap, first.position)
        for finder in self.finders.values():
            self._attach_agent(finder, now, self.latest_time, final=final)
        hurry = sum(len(live.held) for live in self.sessions) > MAX_HELD
        for live in self.sessions:
            live.release(now, hurry=hurry, final=final)

    def remove(self, live: LiveSession) -> None:
        self.sessions.remove(live)
        # Its sinks refer back to it, and would keep it in memory until a full garbage collection.
        live.sinks = ()
        for finder in self.finders.values():
            if finder.live is live:
                finder.live, finder.seen_until = None, self.dispatched_time

    def forget_processes(self, silent_since: float, is_alive: Callable[[int], bool]) -> None:
        """Drop silent, dead processes. With no exit records the table grows, and slows new sessions."""
        for table in self._tables.values():
            table.by_pid = {
                pid: process
                for pid, process in table.by_pid.items()
                if process.last_time > silent_since
                or is_alive(pid)
                or any(live.has(process) for live in self.sessions)
            }

    def forget(self, followed: FollowedSession) -> None:
        del self.finders[followed]
        self._active_finders = None

    def spread(self, gap: Gap) -> None:
        """Pass a gap of the whole host to every session."""
        self._gaps.append(gap)
        for live in self.sessions:
            live.note_gap(gap)
            if gap.kind == "reboot":
                live.end_host(gap.node)

    def _dispatch(self, entry: QueuedEvent, now: float) -> None:
        event = entry.event
        if event.source != "proc":
            self.dispatched_time = max(self.dispatched_time, event.time)
        second = int(self.latest_time if event.source == "proc" else event.time)
        if self._active_finders is None or self._active_finders[0] != second:
            finders = [finder for finder in self.finders.values() if not second or finder.covers(second)]
            self._active_finders = second, finders
        for finder in self._active_finders[1]:
            finder.observe(entry)
            self._attach_agent(finder, now, event.time)
        if self._is_launch(entry) and self._profile_of(event):
            for other in (other for live in self.sessions for other in live.families_on(event.node)):
                other.disown(entry.process)
        self._offer([live for live in self.sessions if live.session.has_log], entry, now)
        if not entry.agents:
            trees = [live for live in self.sessions if not live.session.has_log]
            # Most events are of a process that one tree has already.
            trees = [live for live in trees if live.has(entry.process) and live.claimant(entry)] or trees
            claims = [(live, family) for live in trees if (family := live.claimant(entry))]
            best = max(claims, key=lambda claim: claim[1].is_descendant(entry.process), default=None)
            if best := best or self._open_process_session(entry, self._profile_of(event), now):
                best[0].offer(entry, best[1], now)
        (self._running if event.source == "proc" else self._past).append(entry)

    def _profile_of(self, event: Event) -> str | None:
        label = event.actor.label
        return profile_among(label, self.config.profiles) or profile_among(label, self.config.runs)

    def _is_launch(self, entry: QueuedEvent) -> bool:
        """Return whether the process started with no fork, though forks are logged: it came from outside."""
        process, event = entry.process, entry.event
        if not (event.kind == "exec" and event.outcome == "ok" and process.first_time == event.time):
            return False
        gap = self._gaps[-1] if self._gaps else None
        has_lost = gap and gap.kind == "lost" and event.time - (gap.time or 0) < 5
        is_unforked = not (process.forked or has_lost or event.source == "proc")
        return self.are_forks_logged and is_unforked

    def _offer(self, sessions: list[LiveSession], entry: QueuedEvent, now: float) -> None:
        """Give the entry to the sessions that claim it. Of those that share an agent, only the best fit."""
        # A session that runs inside another's call has its own root, so both get the entry.
        rivals: dict[Process, list[tuple[LiveSession, Family]]] = {}
        for live in sessions:
            if family := live.claimant(entry):
                rivals.setdefault(family.root, []).append((live, family))
            else:
                live.offer(entry, None, now)
        for root, claims in rivals.items():
            if root not in entry.agents:
                live, family = max(claims, key=lambda claim: claim[0].fit(entry)) if claims[1:] else claims[0]
                live.offer(entry, family, now)
                entry.agents += (root,)

    def _open_session(
        self, session: Session, first: QueuedEvent, event: Event, home: str | None
    ) -> LiveSession:
        context = self.config.context_for(session, event, home)
        history = self.config.history_for(context, event)
        live = LiveSession(context, self.config.detection, hold=self.config.hold, position=first.position)
        live.coverage.has_all_rules = bool(history and history.run)
        live.sinks = [
            *([RunSummary(context, history, tries_runtimes=self.config.tries_runtimes)] if history else []),
            *self._sinks_for(live),
        ]
        if first.event.source == "proc":
            live.note_gap(Gap("coverage", "it was already running when watching began", session=session.id))
        for gap in self._gaps:
            if gap.kind == "coverage" or (gap.time or 0) >= first.event.time:
                live.note_gap(gap)
        self.sessions.append(live)
        return live

    def _open_process_session(
        self, entry: QueuedEvent, profile: str | None, now: float
    ) -> tuple[LiveSession, Family] | None:
        """Open a session with no log, if the entry's process is one of those watched."""
        event, root = entry.event, entry.process
        named = (process for process in (root, root.parent) if process and process.pid == self.config.pid)
        if not self._is_pid_found and (chosen := next(named, None)):
            root, profile, self._is_pid_found = chosen, None, True
        elif profile is None or event.kind == "exit":
            return None
        agent = agent_running(event) or "process"
        source = f"profile {profile}" if profile else f"pid {root.pid}"
        name = self.config.name_for(f"{profile or 'pid'}-{root.pid}-{int(root.first_time)}", entry.position)
        session = Session(name, agent, source, root.first_time, root.first_time, event.cwd, has_log=False)
        live = self._open_session(session, entry, event, None)
        live.profile = profile
        if self.config.follows_logs and event.source != "proc":
            live.not_before = now + (self.config.hold / 2 if agent == "process" else self.config.log_grace)
        is_birth = profile and event.kind == "exec" and event.source != "proc"
        family = Family(root, self._tables[event.node], "high", since=entry.order if is_birth else 0)
        evidence = f"it is the first under the profile {profile}" if profile else "--pid"
        live.add_family(family, AgentProcess(root.pid, event.actor.exe, event.node, "high", evidence))
        return live, family

    def _attach_agent(self, finder: AgentFinder, now: float, time: float, *, final: bool = False) -> None:
        """If the finder has found its agent, add that family to its session and replay its past events."""
        location = finder.found(now, time, final=final)
        if location is None or self._is_other_sessions(location, finder):
            return
        past = [*self._running, *self._past]
        root, birth = finder.origin(location, past)
        candidate = location.candidate
        past = past[past.index(birth) :] if birth else past
        since = birth.order if birth else 0
        family = Family(root, self._tables[candidate.node], location.confidence, since=since)
        root.alive_until = candidate.last_time
        if finder.live is None:
            own = (entry for entry in past if entry.process is root)
            first = next(own, None) or QueuedEvent(self.unfinished or 0, now, candidate.event, root, 0)
            finder.live = self._open_session(finder.session, first, candidate.event, candidate.home)
        agent = AgentProcess(root.pid, candidate.exe, candidate.node, location.confidence, location.evidence)
        finder.live.add_family(family, agent)
        finder.location = location
        for entry in past:
            is_taken = entry.is_reported_by_a_tree or (root in entry.agents and entry.event.source != "proc")
            if is_taken or entry.event.node != candidate.node or not family.may_include(entry.process):
                continue
            is_claimed = family.claims(entry.process, finder.session.cwd)
            finder.live.offer(entry, family if is_claimed else None, now)
            if is_claimed:
                entry.agents += (root,)

    def _is_other_sessions(self, location: Location, finder: AgentFinder) -> bool:
        """Return whether the process writes another session's log. Two agents may run the same commands."""
        candidate = location.candidate
        return not (candidate.writes_log or candidate.named) and any(
            other is not finder and other.writer is candidate.process for other in self.finders.values()
        )
