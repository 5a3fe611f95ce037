"""Everything that a correlation found, ready for any format."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fencekernel.model.attribution import CONFIDENCES, AttributedEvent, Confidence
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.finding import SEVERITIES, Finding, Severity, rank
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.model.session import Session

Logging = Literal["narrow", "full"]


class AgentProcess(NamedTuple):
    """A process that was identified as a session's agent, and the evidence for that."""

    pid: int
    exe: str | None
    node: str | None
    confidence: Confidence
    evidence: str


@dataclass
class SessionSummary:
    """A session, with its agent processes, event counts, findings and gaps."""

    session: Session
    processes: list[AgentProcess]
    home: str | None = None
    # Whose session it is, and on which host, as far as the records say.
    uid: int | None = None
    user: str | None = None
    host: str | None = None
    confidences: Counter[str] = field(default_factory=Counter)
    # Attributed events by tool call; None is the agent's own.
    events_by_call: Counter[str | None] = field(default_factory=Counter)
    # Filled in when the session ends. Suppressed findings are among them.
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The run that it is part of, and the grants that came and went under its profile.
    run: RunRecord | None = None
    changes: list[PolicyChange] = field(default_factory=list)
    capabilities: CapabilitySet | None = None
    # "narrow" if routine reads were left out. A process's exit says so, and until then it is not known.
    logging: Logging | None = None
    # For a recording of a run.
    denials: list["Denial"] = field(default_factory=list)
    requests: list["RequestCount"] = field(default_factory=list)

    @property
    def owner(self) -> str | None:
        """The user's name, or else their uid."""
        return self.user or (None if self.uid is None else f"uid {self.uid}")

    def count(self, attributed: AttributedEvent) -> None:
        self.count_one(attributed.confidence, attributed.call.id if attributed.call else None)
        if attributed.event.kind == "exit":
            self.note_exit(is_narrow=attributed.event.is_narrow)

    def count_one(self, confidence: Confidence, call: str | None) -> None:
        self.confidences[confidence] += 1
        self.events_by_call[call] += 1

    def note_exit(self, *, is_narrow: bool) -> None:
        self.logging = "narrow" if is_narrow or self.logging == "narrow" else "full"


@dataclass
class Denial:
    """Something that was refused during a run, however often."""

    action: str
    resource: str
    reason: str
    # The change to the manifest that would allow it, or else what to do.
    fix: str | None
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
    """The findings of one or more sessions, the most severe first, and what could not be seen."""

    sessions: list[SessionSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    suppressed: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # None where we did not launch the session.
    denials: list[Denial] | None = None
    requests: list[RequestCount] = field(default_factory=list)

    @classmethod
    def of(cls, sessions: list[SessionSummary], gaps: Iterable[Gap]) -> "Report":
        found = [finding for summary in sessions for finding in summary.findings]
        active = [finding for finding in found if finding.suppressed is None]
        active.sort(
            key=lambda one: (-rank(one.severity), -CONFIDENCES.index(one.confidence), one.time, one.rule)
        )
        suppressed = [finding for finding in found if finding.suppressed is not None]
        return cls(sessions, active, suppressed, list(gaps))

    def with_sessions(self) -> Iterator[tuple[Finding, SessionSummary]]:
        """Yield each finding, the suppressed ones last, with its session. Two sessions may share an id."""
        owners = {id(finding): summary for summary in self.sessions for finding in summary.findings}
        by_id = {summary.session.id: summary for summary in self.sessions}
        for finding in (*self.findings, *self.suppressed):
            yield finding, owners.get(id(finding)) or by_id[finding.session]

    def reaches(self, severity: Severity | None) -> bool:
        """Return whether a finding is at least this severe."""
        if severity is not None and severity not in SEVERITIES:
            raise ValueError(f"{severity!r} is not a severity; use one of: {', '.join(SEVERITIES)}")
        return severity is not None and any(
            rank(finding.severity) >= rank(severity) for finding in self.findings
        )

    def to_dict(self, *, masked: bool = True) -> JsonObject:
        """Return what `correlate --format json` prints."""
        # The codec imports this module.
        from fencekernel.model.codec import report_object

        return report_object(self, masked=masked)
