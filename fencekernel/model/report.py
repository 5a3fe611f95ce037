"""Everything that a correlation found, ready for any format."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.model.attribution import CONFIDENCES, Confidence
from fencekernel.model.finding import Finding, rank
from fencekernel.model.gap import Gap
from fencekernel.model.session import Session


class AgentProcess(NamedTuple):
    pid: int
    exe: str | None
    node: str | None
    confidence: Confidence
    evidence: str


@dataclass
class SessionSummary:
    session: Session
    processes: list[AgentProcess]
    home: str | None = None
    confidences: Counter[str] = field(default_factory=Counter)
    # Attributed events by tool call; None is the agent's own.
    events_by_call: Counter[str | None] = field(default_factory=Counter)


@dataclass
class Denial:
    """Something that was refused during a run, however often."""

    action: str
    resource: str
    reason: str
    # The change to the manifest that would allow it, or else what to do.
    mend: str | None
    protection: str | None
    program: str | None
    tool_call: str | None
    # Programs try this as a matter of course, and do without.
    incidental: bool = False
    count: int = 1


class RequestCount(NamedTuple):
    """What one process asked of the proxy under one tool call."""

    host: str | None
    port: int | None
    address: str | None
    outcome: str | None
    pid: int | None
    program: str | None
    tool_call: str | None
    times: int = 1


@dataclass
class Report:
    sessions: list[SessionSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    suppressed: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # None where we did not launch the session.
    denials: list[Denial] | None = None
    requests: list[RequestCount] = field(default_factory=list)

    def sort(self) -> None:
        self.findings.sort(
            key=lambda each: (-rank(each.severity), -CONFIDENCES.index(each.confidence), each.time, each.rule)
        )
