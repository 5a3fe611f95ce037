"""Reports on every agent in some audit logs, with its own log or without."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.logs.find import (
    FoundSessions,
    last_change,
    list_sessions,
    logs_in_homes,
    read_files,
    subagent_files,
)
from fencekernel.analysis.offline import CorrelateSettings, OfflineAnalysis, open_logs
from fencekernel.analysis.written_logs import log_gaps
from fencekernel.correlate.calls import OPEN_END, SLACK
from fencekernel.correlate.coverage import RULES_HINT
from fencekernel.correlate.locate import log_marks
from fencekernel.evidence.layout import holds_recordings
from fencekernel.investigate.discovery import Discovery, FoundAgent
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.clock import rfc3339
from fencekernel.model.errors import CannotSeeError, InputError, Warn
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.report import Report, SessionSummary
from fencekernel.model.session import Session
from fencekernel.model.sink import EventCallback, Sink
from fencekernel.system.users import homes_to_search
from fencekernel.tail.runs import RunTracker
from fencekernel.telemetry.audit.files import Progress
from fencekernel.telemetry.audit.index import LogIndex
from fencekernel.text.display import plural

# `LogIndex` shares its work from a few sessions on, and their number is not known yet.
MANY_SESSIONS = 100


def run_tracker(gaps: GapTally) -> RunTracker:
    return RunTracker(set(), lambda *_: None, gaps.add, follows_runs=False)


class Scan:
    """Pairs the agents that `discovery` finds with their logs, and analyses each."""

    def __init__(
        self,
        settings: CorrelateSettings,
        given: Sequence[str],
        profiles: Sequence[str],
        sinks: Sequence[Sink],
        warn: Warn,
    ) -> None:
        """`given` are agents' logs, or folders of them."""
        self.settings = settings
        self._offline = OfflineAnalysis(settings, [*sinks, EventCallback(self._note_claim)], warn)
        self._offline.siblings.looks_beside = False
        self._homes = homes_to_search(settings.options.home, settings.options.user)
        self._given = FoundSessions()
        for name in given:
            # An emptied log is reported as such, and its agent is judged without it.
            if not (os.path.isfile(name) and os.path.getsize(name) == 0):
                found = list_sessions([name], self._homes)
                self._given.sessions += found.sessions
                self._given.refusals += found.refusals
        self.discovery = Discovery({*profiles, *filter(None, [self._offline.label])})
        self._gaps = GapTally()
        # By the event at which each was found.
        self._unclaimed: dict[tuple[str | None, str], FoundAgent] = {}

    def _note_claim(self, attributed: AttributedEvent) -> None:
        key = attributed.event.node, attributed.event.id
        # A guess does not settle whose a process is, if it keeps a log of its own.
        if (agent := self._unclaimed.get(key)) and (attributed.confidence != "low" or not agent.logs):
            del self._unclaimed[key]

    def report(self, index: LogIndex) -> Report:
        """Call this once `discovery` has read the log."""
        node = self.settings.node
        agents = [agent for agent in self.discovery.agents if node in (None, agent.candidate.node)]
        self._unclaimed = {(agent.candidate.node, agent.candidate.event.id): agent for agent in agents}
        first, last = index.time_range
        sessions = self._given.sessions + self._written_sessions(agents)
        self._offline.siblings.add(sessions)
        for agent in agents:
            _complete_from_shells(agent, sessions)
        summaries = [
            summary
            for session in sessions
            if (session.start or 0) <= last and first <= (session.end or 0) + OPEN_END
            for summary in self._analyse(session, index)
        ]
        summaries += self._pair_by_time(index, sessions)
        missing = {gap.source: gap for gap in log_gaps(index, sessions, self._offline.outlasting)}
        while self._unclaimed:
            agent = self._unclaimed.pop(next(iter(self._unclaimed)))
            session = agent.session(index[0].source)
            # As the session's own gaps, they are recorded with it.
            session.gaps = [replace(missing[log], session=session.id) for log in agent.logs if log in missing]
            if (known := known_agents().get(agent.name or "")) and known.shared_log:
                message = (
                    f"no session of this agent was found in ~/{known.folder}; pass that folder with --session"
                )
                session.gaps.append(Gap("session-log", message, session=session.id))
            for summary in self._analyse(session, index, agent):
                summaries.append(summary)
                missing = {log: gap for log, gap in missing.items() if log not in agent.logs}
        summaries.sort(key=lambda summary: summary.session.start or 0)
        gaps = list(missing.values())
        gaps += (gap for summary in summaries for gap in summary.gaps)
        gaps += (Gap("session-log", str(error)) for error in self._given.refusals)
        # An agent may have run unseen while records were lost, so the whole log's gaps count.
        told = {(gap.kind, gap.message) for gap in gaps}
        gaps += (gap for gap in self.discovery.gaps if (gap.kind, gap.message) not in told)
        if "exec" not in self.discovery.kinds:
            gaps.append(Gap("coverage", "the log has no exec record, so agents may have been missed"))
        return Report.of(summaries, [*gaps, *self._gaps, *index.gaps, *self._offline.detection.gaps])

    def _analyse(
        self, session: Session, index: LogIndex, agent: FoundAgent | None = None
    ) -> Iterator[SessionSummary]:
        try:
            located = self._offline.locate(session, index, agent.location if agent else None)
            yield self._offline.analyse(located, run_tracker(self._gaps))
        except CannotSeeError as error:
            self._gaps.add(Gap("unseen-session", error.message, session=session.id))

    def _written_sessions(self, agents: list[FoundAgent]) -> list[Session]:
        """Read the logs that the agents wrote, if they are on this host and were not given."""
        marks = [mark for session in self._given.sessions for mark in log_marks(session)]
        wanted = [path for agent in agents for path in agent.logs if not any(mark in path for mark in marks)]
        paths = list(filter(os.path.lexists, wanted))
        # Codex moves an old log to its archive, and may compress it.
        if moved := {os.path.basename(path) for path in set(wanted).difference(paths)}:
            on_host = logs_in_homes(self._homes)
            paths += (path for path in on_host if os.path.basename(path).removesuffix(".zst") in moved)
        main = read_files(paths).sessions
        more = [path for session in main for path in subagent_files(session.source, [session])]
        return read_files(paths + more).sessions if more else main

    def _pair_by_time(self, index: LogIndex, known: list[Session]) -> Iterator[SessionSummary]:
        """Try this host's other logs on the agents that were not seen to open theirs."""
        silent = [agent for agent in self._unclaimed.values() if agent.name and not agent.logs]
        if not silent:
            return
        paths = [
            path for path in logs_in_homes(self._homes) if last_change(path) >= silent[0].candidate.event.time
        ]
        names = {session.id for session in known}
        others = (session for session in read_files(paths).sessions if session.id not in names)
        fitting = [session for session in others if any(_may_be_of(session, agent) for agent in silent)]
        paired = []
        for session in fitting:
            with suppress(CannotSeeError):
                located = self._offline.locate(session, index)
                if all(anchor.location.confidence != "low" for anchor in located.anchors):
                    paired.append(located)
        # Work is left to a sibling only if that sibling is reported too.
        self._offline.siblings.add(located.session for located in paired)
        for located in paired:
            with suppress(CannotSeeError):
                yield self._offline.analyse(located, run_tracker(self._gaps))


def _complete_from_shells(agent: FoundAgent, sessions: list[Session]) -> None:
    """Give a session the commands that its agent ran after its log's last record, and a gap that says so."""
    own = [one for one in sessions if any(mark in log for mark in log_marks(one) for log in agent.logs)]
    if not own:
        return
    session = max(own, key=lambda one: one.end or 0)
    end = session.end or 0
    if later := [call for call in agent.calls.values() if call.start > end + SLACK]:
        session.calls |= {call.id: call for call in later}
        session.cover(agent.candidate.last_time)
        marks = log_marks(session)
        has_moved_on = any(
            time > end and not any(mark in log for mark in marks) for log, time in agent.logs.items()
        )
        what = (
            "the agent went on in a log that is missing"
            if has_moved_on
            else "this log is shorter than what was written"
        )
        message = (
            f"{what}: it ends at {rfc3339(end)}, and {plural(len(later), 'later command')} had to be rebuilt"
        )
        session.gaps.append(Gap("session-log", message, source=session.source, session=session.id))


def _may_be_of(session: Session, agent: FoundAgent) -> bool:
    first, last = agent.candidate.event.time, agent.candidate.last_time
    return session.agent == agent.name and (session.start or 0) <= last and first <= (session.end or 0)


def scan_logs(scan: Scan, progress: Progress | None = None) -> Report:
    """Return the report on every agent. Raises CannotSeeError if the logs could not have shown one."""
    logs, syslog_tags = scan.settings.logs, scan.settings.syslog_tags
    for folder in filter(holds_recordings, logs):
        if os.listdir(folder):
            raise InputError(
                "holds recordings, not audit logs", source=folder, hint="use `report` or `digest` on it"
            )
    with closing(open_logs(logs, syslog_tags, progress, sessions=MANY_SESSIONS)) as index:
        for _ in scan.discovery.read(index):
            pass
        report = scan.report(index)
    if not report.sessions and "exec" not in scan.discovery.kinds:
        raise CannotSeeError("the log has no exec record, so it cannot show an agent", hint=RULES_HINT)
    return report
