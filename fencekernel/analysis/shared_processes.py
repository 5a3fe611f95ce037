"""Works out which sessions of a finished log were served by the same process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.logs.find import sessions_beside
from fencekernel.analysis.offline_session import OfflineSession
from fencekernel.correlate.calls import CallIndex
from fencekernel.correlate.siblings import Siblings
from fencekernel.model.errors import CannotSeeError
from fencekernel.model.gap import Gap
from fencekernel.model.session import Session

# A host, a pid, and the event at which that pid became the agent.
_Process = tuple[str | None, int, str]


def _processes(located: OfflineSession) -> set[_Process]:
    sure = (anchor for anchor in located.anchors if anchor.location.confidence != "low")
    return {(anchor.event.node, anchor.pid, anchor.event.id) for anchor in sure}


class SharedProcesses:
    """Gives each session its siblings: those that are reported on too, or else those beside its log."""

    def __init__(self) -> None:
        # False if the report stands for the whole log, so that no work may be left out of it.
        self.looks_beside = True
        self._reported: dict[str, Session] = {}
        self._calls: dict[str, CallIndex] = {}
        self._processes: dict[str, set[_Process]] = {}

    def add(self, reported: Iterable[Session]) -> None:
        self._reported |= {session.id: session for session in reported}

    def siblings_of(
        self, located: OfflineSession, locate: Callable[[Session], OfflineSession]
    ) -> Siblings | None:
        session = located.session
        agent = known_agents().get(session.agent)
        if not (agent and agent.shares_processes and session.has_log) or session.is_by_gate:
            return None
        own = self._processes[session.id] = _processes(located)
        since = located.anchors[0].event.time
        others = [
            other
            for other in self._reported.values()
            if other.agent == session.agent and other is not session
        ]
        if not others and self.looks_beside:
            others = list(sessions_beside(session, since))
        others = [other for other in others if (other.end or 0) >= since]

        def shares_process(other: Session) -> bool:
            if other.id not in self._processes:
                self._processes[other.id] = set()
                with suppress(CannotSeeError):
                    self._processes[other.id] = _processes(locate(other))
            return not own.isdisjoint(self._processes[other.id])

        return Siblings(others, self._calls_of, shares_process) if others else None

    def _calls_of(self, session: Session) -> CallIndex:
        if session.id not in self._calls:
            self._calls[session.id] = CallIndex(session)
        return self._calls[session.id]

    def gaps(self, siblings: Siblings, session: Session) -> Iterator[Gap]:
        """Yield a gap for each sibling whose work was left out, and is in no other part of the report."""
        for name, count in siblings.explained.items():
            if name not in self._reported:
                message = f"the agent's process also served session {name}, whose work is not in this report"
                yield Gap("outside-session", message, count, session=session.id)
