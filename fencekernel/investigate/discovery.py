"""Finds every agent in an audit log: by its program, by its profile, or by the log that it writes."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from fencekernel.agents.behaviour import agent_logging_to, agent_running, known_agents
from fencekernel.agents.programs import base_name, is_one_of, kinds_of, program_list
from fencekernel.analysis.written_logs import may_name_a_log, written_log
from fencekernel.correlate.calls import shell_script, unwrapped
from fencekernel.correlate.locate import Candidate, Location, ProcessTables
from fencekernel.correlate.processes import Process
from fencekernel.model.event import Actor, Event
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.labels import RUN_LABEL, base_label
from fencekernel.model.session import Session, ToolCall
from fencekernel.policy.audit_rules import key_for
from fencekernel.telemetry.audit.fields import profile_among
from fencekernel.telemetry.audit.index import LogIndex

# The tool of a call that was rebuilt from the kernel's record of its shell.
REBUILT_TOOL = "shell"


@dataclass(eq=False)
class FoundAgent:
    """A process that is an agent, with what was seen of it and of its descendants."""

    candidate: Candidate
    evidence: str
    # Of a known agent.
    name: str | None
    profile: str | None
    # Each with the time of its last write.
    logs: dict[str, float] = field(default_factory=dict)
    # By their shells.
    calls: dict[Process, ToolCall] = field(default_factory=dict)

    @property
    def location(self) -> Location:
        return Location(self.candidate, "high", self.evidence)

    def session(self, source: str) -> Session:
        """Return a session to judge it by, in place of its own log. `source` names the audit log."""
        first, pid = self.candidate.event, self.candidate.process.pid
        name = f"{self.profile or self.name}-{pid}-{int(first.time)}"
        session = Session(
            name, self.name or "process", source, first.time, self.candidate.last_time, first.cwd
        )
        session.has_log, session.calls = False, {call.id: call for call in self.calls.values()}
        return session


class Discovery:
    """Reads a log once. `profiles` are labels that count as an agent's, besides those of our own rules."""

    def __init__(self, profiles: Set[str]) -> None:
        self.agents: list[FoundAgent] = []
        self.gaps = GapTally()
        self.kinds: set[str] = set()
        self._profiles = profiles
        self._tables = ProcessTables()
        self._owners: WeakKeyDictionary[Process, FoundAgent] = WeakKeyDictionary()

    def read(self, index: LogIndex, *, every_open: bool = False) -> Iterator[tuple[Event, Process | None]]:
        """Yield each event that was decoded, with its process."""
        for position, items in index.read(0, lambda _: True, None if every_open else self._wants_open):
            for item in items or ():
                if isinstance(item, Gap):
                    self.gaps.add(item)
                    if item.kind == "reboot":
                        self._tables.pop(item.node, None)
                    continue
                self.kinds.add(item.kind)
                if process := self._tables[item.node].observe(item):
                    self._observe(item, process, position)
                yield item, process

    def _wants_open(self, node: str | None, actor: Actor, text: bytes) -> bool:
        process = self._tables[node].by_pid.get(actor.pid or 0)
        return process is None or process.actor is not actor or process.exited or may_name_a_log(text)

    def _observe(self, event: Event, process: Process, position: int) -> None:
        if event.kind == "exec" and event.outcome != "ok":
            return
        agent = self._owners.get(process) or next(
            filter(None, map(self._owners.get, process.ancestors())), None
        )
        agent = agent or self._recognise(event, process, position)
        if agent is None:
            return
        self._owners[process] = agent
        agent.candidate.last_time = max(agent.candidate.last_time, event.time)
        if log := written_log(event):
            agent.logs[log] = event.time
            agent.name = agent.name or agent_logging_to(log)
            if home := re.match(f"(/.*)/{re.escape(known_agents()[str(agent.name)].folder)}/", log):
                agent.candidate.home = home[1]
        if event.kind == "exec":
            agent.name = agent.name or agent_running(event)
            _note_command(agent, event, process)
        elif event.kind == "exit" and (call := agent.calls.get(process)):
            call.end, call.background = event.time, False
        if agent.calls and (call := next(filter(None, map(agent.calls.get, process.lineage())), None)):
            call.end = max(call.end or 0, event.time) if call.background else call.end

    def _recognise(self, event: Event, process: Process, position: int) -> FoundAgent | None:
        # Claude Code's program is also its grep and its find.
        if event.kind == "exit" or base_name((event.argv or [""])[0]) in program_list("searchers"):
            return None
        name, profile, log = agent_running(event), self._profile_of(event), written_log(event)
        exe = event.actor.exe
        if profile:
            evidence = f"it is the first under the profile {profile}"
        elif name:
            evidence = "it runs the agent's program"
        # A backup that is restored, or an editor, writes such a file too.
        elif log and (is_one_of(exe, "interpreters") or not kinds_of(frozenset([base_name(exe)]))):
            evidence = "it writes an agent's log"
        else:
            return None
        candidate = Candidate(process, event.node, event, position, event.time)
        self.agents.append(FoundAgent(candidate, evidence, name, profile))
        return self.agents[-1]

    def _profile_of(self, event: Event) -> str | None:
        label = base_label(event.actor.label)
        if label in ("", "unconfined"):
            return profile_among(label, self._profiles)
        if re.fullmatch(RUN_LABEL, label):
            # Until its exec, the process under a run's profile is still the launcher.
            return label if event.actor.uid or event.kind == "exec" else None
        is_ours = event.source == "ebpf" or f'key="{key_for(label)}'.encode() in event.raw
        return label if is_ours else profile_among(label, self._profiles)


def _note_command(agent: FoundAgent, event: Event, process: Process) -> None:
    """Rebuild a tool call, if this is the shell in which the agent runs one."""
    behaviour, script = known_agents().get(agent.name or ""), shell_script(event.argv or ())
    if not (behaviour and script) or any(above in agent.calls for above in process.lineage()):
        return
    if re.search(behaviour.wrapper, script):
        command = unwrapped(script)
    elif behaviour.own_scripts and not re.search(behaviour.own_scripts, script):
        if not (process.parent and behaviour.is_program(process.parent.exe)):
            return
        command = script
    else:
        return
    call = ToolCall(
        f"shell-{event.id.rpartition(':')[2]}", REBUILT_TOOL, "shell", event.time, event.time, "ok"
    )
    # Until its shell is seen to exit, nothing says when it returned, so none of its processes outlives it.
    call.commands, call.cwd, call.background = [command], event.cwd, True
    agent.calls[process] = call
