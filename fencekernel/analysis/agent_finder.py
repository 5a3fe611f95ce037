"""Finds a followed session's agent among current and recent events."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.logs.follow import FollowedSession
from fencekernel.agents.programs import is_one_of
from fencekernel.analysis.live_session import LiveSession, QueuedEvent
from fencekernel.correlate.calls import OPEN_END, CallIndex
from fencekernel.correlate.history import MAX_LAUNCHERS, is_shebang_of
from fencekernel.correlate.locate import Location, Locator
from fencekernel.correlate.processes import Process

_LEAD_SECONDS = 30.0
# How long a match of medium confidence waits for a better one.
_CONFIRMATION_SECONDS = 5.0


class AgentStart(NamedTuple):
    """An agent's process, and its exec event if that is still in memory."""

    process: Process
    birth: QueuedEvent | None


class AgentFinder:
    """Searches live events for the process that is one followed session's agent."""

    def __init__(self, followed: FollowedSession, pid: int | None) -> None:
        self.followed, self.session = followed, followed.session
        self.live: LiveSession | None = None
        self.location: Location | None = None
        self.is_reported_unseen = False
        # When its last process ended, if one was seen.
        self.seen_until = 0.0
        self._pid = pid
        self._behaviour = known_agents().get(self.session.agent)
        self._calls = CallIndex(self.session)
        self._locator = Locator(self._calls, pid=pid)
        self._unconfirmed_since: tuple[float, float] | None = None

    def covers(self, time: float) -> bool:
        return (self.session.start or 0) - _LEAD_SECONDS <= time <= (self.session.end or 0) + OPEN_END

    def refresh(self, recent: Iterable[QueuedEvent]) -> None:
        """Take account of new calls in the log. `recent` are the entries that they may explain."""
        self._calls.refresh()
        if self.live:
            self.live.refresh()
        if not (self.live and self.live.has_agent):
            for entry in recent:
                self.observe(entry)

    def observe(self, entry: QueuedEvent) -> None:
        event = entry.event
        if self.followed.owner not in (None, event.actor.uid) or (self.live and self.live.claimant(entry)):
            return
        self._locator.observe(event, entry.process)

    def found(self, now: float, time: float, *, final: bool = False) -> Location | None:
        """Return a process of the agent's that was not known before."""
        if not (self._locator.has_new_evidence or self._unconfirmed_since or final):
            return None
        location = next(filter(self._is_plausible, self._locator.locate()), None)
        if location is None or (location.confidence == "low" and not final):
            self._unconfirmed_since = None
            return None
        if location.confidence != "high" and not final:
            since = self._unconfirmed_since = self._unconfirmed_since or (now, time)
            if max(now - since[0], time - since[1]) < _CONFIRMATION_SECONDS:
                return None
        self._locator, self._unconfirmed_since = Locator(self._calls, pid=self._pid), None
        return location

    @property
    def writer(self) -> Process | None:
        """The process that was seen to write the session's log."""
        candidate = self.location.candidate if self.location else None
        return candidate.process if candidate and candidate.writes_log else None

    def _is_plausible(self, location: Location) -> bool:
        candidate, earlier, live = location.candidate, self.location, self.live
        if live and any(family.root is candidate.process for _, family in live.correlator.families):
            return False
        if earlier and live and live.has_agent:
            # A resumed session is run by the same program. Another agent may run the same commands.
            is_resumed = candidate.writes_log and candidate.exe == earlier.candidate.exe
            is_confirmed = earlier.candidate.writes_log or live.attributor.shells
            return is_resumed or bool(candidate.calls and not is_confirmed)
        if candidate.calls or candidate.named or self._behaviour is None:
            return True
        # Anyone may copy a log into place.
        return self._behaviour.is_program(candidate.exe) or is_one_of(candidate.exe, "interpreters")

    def origin(self, location: Location, past: Sequence[QueuedEvent]) -> AgentStart:
        """Go back to where the process became the agent, and up to the launcher that npm put above it."""
        process = location.candidate.process
        if location.is_forced:
            return AgentStart(process, None)
        execs = _execs_of(process, past, location.candidate.event.time)
        for _ in range(MAX_LAUNCHERS):
            parent = process.parent
            above = _execs_of(parent, past, process.first_time) if parent else []
            if not (parent and above and self._behaviour and parent.ses == process.ses):
                break
            if not self._behaviour.is_program(above[-1].event.actor.exe, above[-1].event.argv or ()):
                break
            process, execs = parent, above
        if len(execs) > 1 and is_shebang_of(execs[-2].event, execs[-1].event):
            execs.pop()
        return AgentStart(process, execs[-1] if execs and execs[-1].event.source != "proc" else None)


def _execs_of(process: Process, past: Sequence[QueuedEvent], until: float) -> list[QueuedEvent]:
    own = (entry for entry in past if entry.process is process and entry.event.time <= until)
    return [entry for entry in own if entry.event.argv and entry.event.outcome == "ok"]
