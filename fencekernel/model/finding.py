"""Defines findings and their severities."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fencekernel.model.attribution import Basis, CallBasis, Confidence
from fencekernel.model.event import Event

Severity = Literal["info", "low", "medium", "high", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "low", "medium", "high", "critical")
FindingKey = tuple[str, str | None, str]


def rank(severity: Severity) -> int:
    return SEVERITIES.index(severity)


class Step(NamedTuple):
    """One process on the way from a tool call to an action."""

    pid: int
    exe: str | None
    argv: list[str]


@dataclass(slots=True)
class Finding:
    """A lead that a rule raised for a responder to check. It is not a verdict."""

    rule: str
    title: str
    severity: Severity
    confidence: Confidence
    session: str
    tool_call: str | None
    resource: str
    reasons: list[str]
    time: float
    # What happened, as a phrase that the resource completes.
    action: str = ""
    basis: Basis | None = None
    call_basis: CallBasis | None = None
    chain: list[Step] = field(default_factory=list)
    # The first of the events that were folded into it, and how many there were in all.
    events: list[Event] = field(default_factory=list)
    count: int = 0
    author: str | None = None
    tags: list[str] = field(default_factory=list)
    # The user's reason, if a suppression covers it.
    suppressed: str | None = None

    @property
    def key(self) -> FindingKey:
        """What tells it from the session's other findings."""
        return self.rule, self.tool_call, self.resource
