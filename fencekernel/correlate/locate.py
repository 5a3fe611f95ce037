"""Works out which process is the agent, from the evidence: its own log, its commands, its paths."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.programs import is_one_of
from fencekernel.correlate.calls import CallIndex, Fit
from fencekernel.correlate.processes import Process, ProcessTable
from fencekernel.model.attribution import Confidence
from fencekernel.model.event import Event
from fencekernel.model.session import MCP_SERVER, Session
from fencekernel.telemetry.audit.fields import profiles_in

_PATH_WEIGHT = 1.0
_MIN_UNIQUE_ID_LENGTH = 8
_MAX_WRAPPERS = 3


@dataclass(eq=False)
class Candidate:
    process: Process
    node: str | None
    # The first event that pointed at it: its own, or a child's.
    event: Event
    position: int
    last_time: float
    named: bool = False
    writes_log: bool = False
    in_folder: bool = False
    has_label: bool = False
    home: str | None = None
    # The weight of the evidence for each call.
    calls: dict[str, float] = field(default_factory=dict)

    @property
    def exe(self) -> str | None:
        return self.process.actor.exe if self.process.actor else None

    def __str__(self) -> str:
        where = f" on {self.node}" if self.node else ""
        return f"pid {self.process.pid}{f' ({self.exe})' if self.exe else ''}{where}"


class Location(NamedTuple):
    candidate: Candidate
    confidence: Confidence
    evidence: str
    # Others that fit just as well.
    rivals: tuple[Candidate, ...] = ()
    # The operator named it with --pid.
    is_forced: bool = False


def log_marks(session: Session) -> list[str]:
    """Return text that is in the path of the session's own log, wherever it was written."""
    agent = known_agents().get(session.agent)
    names = (
        ("{id}.jsonl", *(agent.log_names if agent else ()))
        if len(session.id) >= _MIN_UNIQUE_ID_LENGTH
        else ()
    )
    return [*(name.format(id=session.id) for name in names), os.path.abspath(session.source)]


class Locator:
    def __init__(self, calls: CallIndex, *, pid: int | None = None, label: str | None = None) -> None:
        self._calls, self._session = calls, calls.session
        self._forced_pid, self._label = pid, label
        self._marks = log_marks(self._session)
        self._behaviour = known_agents().get(self._session.agent)
        self._candidates: dict[Process, Candidate] = {}
        self._running_a_call: WeakSet[Process] = WeakSet()
        # Whether `locate` may now answer otherwise.
        self.has_news = False

    def observe(self, event: Event, process: Process, position: int = 0) -> None:
        def candidate(about: Process) -> Candidate:
            found = self._candidates.get(about) or Candidate(about, event.node, event, position, event.time)
            self._candidates[about], self.has_news = found, True
            found.last_time = max(found.last_time, event.time)
            found.in_folder |= event.cwd is not None and event.cwd == self._session.cwd
            return found

        wanted = self._forced_pid or self._session.pid
        for each in (process, process.parent):
            if each and each.pid == wanted:
                candidate(each).named = True
        if self._label and self._label in profiles_in(event.actor.label):
            chain = [process, *(each for each in process.ancestors() if each.actor)]
            candidate(
                [
                    each
                    for each in chain
                    if each is process or (each.actor and each.actor.label == event.actor.label)
                ][-1]
            ).has_label = True
        if event.kind == "exec" and event.argv and process.parent and not self._is_in_a_call(process):
            for match in self._calls.match_command(event):
                if match.call.ran and (match.fit != Fit.DIRECT or self._may_exec_directly(process.parent)):
                    self._running_a_call.add(process)
                    process.parent.alive_until = self._session.end or 0
                    weights = candidate(process.parent).calls
                    weights[match.call.id] = max(
                        weights.get(match.call.id, 0), match.fit / (2 if match.distance else 1)
                    )
        elif event.path and event.kind != "exec" and not self._is_in_a_call(process):
            written = event.target or (event.path if event.writes else None)
            # Our hook writes a log that names the agent.
            if written and any(mark in written for mark in self._marks) and not self._session.is_by_gate:
                candidate(process).writes_log = True
                folders = "|".join(re.escape(agent.folder) for agent in known_agents().values())
                if under_home := re.match(f"(/.*)/(?:{folders})/", written):
                    candidate(process).home = under_home[1]
            elif (call := self._calls.match_file(event, None)) and call.kind != "search":
                candidate(process).calls.setdefault(call.id, _PATH_WEIGHT)
        elif event.kind == "connect" and event.address and not self._is_in_a_call(process):
            for call in self._calls.around(event.time):
                if any(f"//{event.address}" in url or url == event.address for url in call.urls):
                    candidate(process).calls.setdefault(call.id, _PATH_WEIGHT)

    def _may_exec_directly(self, parent: Process) -> bool:
        """A person at a shell may type the same command. The agents that we know wrap theirs."""
        return not _is_shell(parent) and (self._behaviour is None or parent.actor is not None)

    def _is_in_a_call(self, process: Process) -> bool:
        return any(each in self._running_a_call for each in (process, *process.ancestors()))

    def _is_agent(self, candidate: Candidate) -> bool:
        return candidate.writes_log or bool(self._behaviour and self._behaviour.is_program(candidate.exe))

    def locate(self) -> list[Location]:
        """Return the agent's processes: more than one if the session was resumed."""
        self.has_news = False
        self._credit_agents_for_their_wrappers()
        candidates = list(self._candidates.values())
        if named := [each for each in candidates if each.named]:
            best = max(
                named,
                key=lambda each: (
                    each.writes_log,
                    sum(each.calls.values()),
                    each.last_time - each.event.time,
                ),
            )
            is_vouched = bool(self._forced_pid) or self._session.agent == MCP_SERVER
            if is_vouched or best.calls or best.writes_log or not any(each.calls for each in candidates):
                rivals = tuple(
                    each for each in named if each.node != best.node and not (best.calls or best.writes_log)
                )
                confidence: Confidence = "low" if rivals else "high" if is_vouched or best.calls else "medium"
                evidence = "--pid" if self._forced_pid else "the pid in its log"
                return [Location(best, confidence, evidence, rivals, is_forced=bool(self._forced_pid))]
        if self._forced_pid:
            return []
        found: list[Location] = []
        unexplained = set(self._session.calls)
        candidates = [each for each in candidates if self._is_credible(each)]
        while candidates:
            scores = {each: self._score(each, unexplained) for each in candidates}
            best = max(candidates, key=scores.__getitem__)
            rivals = tuple(
                each
                for each in candidates
                if each is not best and scores[each] == scores[best] and _is_rival(each, best)
            )
            found.append(
                Location(best, "low" if rivals else self._confidence(best), self._evidence(best), rivals)
            )
            unexplained -= best.calls.keys()
            candidates = [
                each
                for each in candidates
                if each is not best and each not in rivals and not _overlap(each, best)
                if (each.writes_log or (not best.writes_log and each.calls.keys() & unexplained))
                and (
                    each.exe == best.exe
                    or (self._is_agent(each) and not _is_shell(each.process) and each.calls)
                )
            ]
        return found

    def _credit_agents_for_their_wrappers(self) -> None:
        """An agent may start its shells through a program of the user's, such as a sandbox."""
        for each in [each for each in self._candidates.values() if each.calls and not self._is_agent(each)]:
            above = (
                self._candidates.get(process)
                for process, _ in zip(each.process.ancestors(), range(_MAX_WRAPPERS), strict=False)
            )
            if agent := next((other for other in above if other and self._is_agent(other)), None):
                agent.calls, each.calls = each.calls | agent.calls, {}

    def _shell_calls(self) -> set[str]:
        return {call.id for call in self._session.calls.values() if call.ran and call.kind == "shell"}

    def _is_credible(self, candidate: Candidate) -> bool:
        """Anyone may open a file that the agent also opened."""
        if candidate.writes_log or candidate.has_label or candidate.calls.keys() & self._shell_calls():
            return True
        if not candidate.calls:
            return False
        is_runtime = is_one_of(candidate.exe, "interpreters") or self._is_agent(candidate)
        return len(candidate.calls) > 1 or is_runtime or (self._behaviour is None and not self._shell_calls())

    def _score(self, candidate: Candidate, unexplained: set[str]) -> tuple[bool | float, ...]:
        weight = sum(weight for call, weight in candidate.calls.items() if call in unexplained)
        # Someone else may write the log for the agent; the one that also runs its commands is the agent.
        return (
            bool(weight) and candidate.writes_log,
            weight,
            candidate.writes_log,
            candidate.has_label,
            candidate.in_folder,
        )

    def _confidence(self, candidate: Candidate) -> Confidence:
        if candidate.writes_log:
            return "high"
        during = [
            call
            for call in self._shell_calls()
            if candidate.event.time - 60 <= self._session.calls[call].start <= candidate.last_time + 60
        ]
        started = candidate.calls.keys() & self._shell_calls()
        if len(started) * 2 < len(during) and not candidate.has_label and len(candidate.calls) < 2:
            return "low"
        return "high" if len(candidate.calls) > 1 or (started and candidate.in_folder) else "medium"

    def _evidence(self, candidate: Candidate) -> str:
        parts = ["it writes the session's log"] * candidate.writes_log + [
            "it has the manifest's label"
        ] * candidate.has_label
        if candidate.calls:
            parts.append(f"it carried out {len(candidate.calls)} of the calls")
        return " and ".join(parts)


def _is_shell(process: Process) -> bool:
    return process.actor is not None and is_one_of(process.actor.exe, "shells")


def _overlap(first: Candidate, second: Candidate) -> bool:
    return first.event.time <= second.last_time and second.event.time <= first.last_time


def _is_rival(other: Candidate, best: Candidate) -> bool:
    """Equal evidence for other calls, at another time, is a resumed session and no rivalry."""
    return bool(other.calls.keys() & best.calls.keys()) or _overlap(other, best)


class ProcessTables(dict[str | None, ProcessTable]):
    """A process table for each host in a log."""

    def __missing__(self, node: str | None) -> ProcessTable:
        table = self[node] = ProcessTable()
        return table
