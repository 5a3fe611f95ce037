"""Defines findings and their severities."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fencekernel.model.attribution import Basis, CallBasis, Confidence
from fencekernel.model.event import Event
from fencekernel.text.masking import mask_name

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


class FlowStep(NamedTuple):
    """One step of a secret's way. A step that only the agent's log shows has no event."""

    event: str | None
    tool_call: str | None
    # A phrase that the resource completes.
    action: str
    resource: str
    program: str | None = None


class PromptedBy(NamedTuple):
    """The earlier content that seems to have asked for an act. The excerpt is masked."""

    tool_call: str | None
    source: str
    excerpt: str


class OtherMatch(NamedTuple):
    """A further rule that matched a finding's act."""

    rule: str
    severity: Severity
    confidence: Confidence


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
    flow: list[FlowStep] = field(default_factory=list)
    prompted_by: PromptedBy | None = None
    also: list[OtherMatch] = field(default_factory=list)
    # What was done to the resource, such as "read". Without it, the rule's matches stand alone.
    act: str | None = None
    # The id that a recording gives.
    stored_id: str | None = None

    @property
    def id(self) -> str:
        """Identifies the act. It stays the same when a graver rule matches that act later."""
        # The resource is masked, so that the id cannot help guess a secret.
        identity = (self.session, self.tool_call, self.act or f"rule {self.rule}", mask_name(self.resource))
        return self.stored_id or hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]

    @property
    def key(self) -> FindingKey:
        """What tells one rule's match from the session's other matches."""
        return self.rule, self.tool_call, self.resource
