"""Compares what two recorded sessions used."""

from typing import NamedTuple

from fencekernel.agents.behaviour import known_agents
from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import EventFields, fields_of
from fencekernel.evidence.capabilities import Capability, generalise, used
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import StoredSession
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.codec import gap_object
from fencekernel.model.errors import InputError
from fencekernel.model.finding import Severity, rank
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import EventCallback
from fencekernel.policy.generalise import portable

_ACTION_ORDER = ("connect", "exec", "write")


class Use(NamedTuple):
    """How a session used a capability. The fields are JSON keys."""

    # The first call that did.
    tool_call: str | None
    # Of the gravest finding about it.
    severity: Severity | None
    protection: str | None
    # Only the agent used it, or its shells did, for themselves.
    routine: bool


Capabilities = dict[Capability, Use]


class Difference(NamedTuple):
    """The capabilities that the later session added and removed, gravest first, and how many both used."""

    before: SessionSummary
    after: SessionSummary
    added: Capabilities
    removed: Capabilities
    shared: int

    @property
    def gaps(self) -> list[Gap]:
        return [*self.before.gaps, *self.after.gaps]

    def without_routine(self) -> "Difference":
        added, removed = (
            {key: use for key, use in changes.items() if not use.routine}
            for changes in (self.added, self.removed)
        )
        return self._replace(added=added, removed=removed)

    def to_dict(self) -> JsonObject:
        changes = {
            name: [capability._asdict() | use._asdict() for capability, use in found.items()]
            for name, found in (("added", self.added), ("removed", self.removed))
        }
        names = {"before": self.before.session.id, "after": self.after.session.id}
        return {"schema": 1, **names, **changes, "gaps": [gap_object(gap, masked=True) for gap in self.gaps]}


def compare_recordings(before: str, after: str) -> Difference:
    (first, old), (second, new) = _capabilities(before), _capabilities(after)
    added, removed = _only_in(new, old), _only_in(old, new)
    return Difference(first, second, added, removed, len(new.keys() & old))


def _only_in(ours: Capabilities, theirs: Capabilities) -> Capabilities:
    def order(key: Capability) -> tuple[object, ...]:
        use = ours[key]
        action = _ACTION_ORDER.index(key.action) if key.action in _ACTION_ORDER else len(_ACTION_ORDER)
        return -rank(use.severity or "info"), use.routine, use.protection is None, not key.denied, action, key

    # A file that was the agent's own is a change once a tool call uses it.
    new = (
        key
        for key, use in ours.items()
        if key not in theirs or (use.protection and theirs[key].routine > use.routine)
    )
    return {key: ours[key] for key in sorted(new, key=order)}


def _capabilities(name: str) -> tuple[SessionSummary, Capabilities]:
    found = find_recordings(name)
    if len(found) > 1:
        hint = f"name one of them, such as {found[0][0].parent}"
        raise InputError(f"holds {len(found)} sessions", source=name, hint=hint)
    # The workspace and the home may be recorded after the first events, so it is read twice.
    summary, uses = StoredSession(found[0]).replay(), Capabilities()
    context = Context(summary.session, summary.session.cwd, summary.home, None)

    def capabilities_of(attributed: AttributedEvent) -> list[Capability]:
        return [generalise(one, summary.session.cwd, summary.home) for one in used(attributed)]

    def note(attributed: AttributedEvent) -> None:
        _restore_member(attributed)
        for key in capabilities_of(attributed):
            known = uses.get(key)
            if known is None or known.routine or known.tool_call is None:
                use = _use(attributed, list(fields_of(attributed, context)))
                uses[key] = use._replace(routine=False) if known and not known.routine else use

    StoredSession(found[0]).replay(EventCallback(note))
    gravest: dict[str, Severity] = {}
    for finding in sorted(summary.findings, key=lambda finding: rank(finding.severity)):
        gravest[portable(finding.resource, summary.session.cwd, summary.home)] = finding.severity
    for key, use in uses.items():
        host = key.resource.rpartition(":")[0] if key.action == "connect" else ""
        severity = gravest.get(key.resource) or gravest.get(host)
        uses[key] = use._replace(severity=severity, routine=use.routine and severity in (None, "info", "low"))
    return summary, uses


def _restore_member(attributed: AttributedEvent) -> None:
    """Set what the fields need to know of a process, and a recording leaves out."""
    member = attributed.member
    member.call = None if attributed.call_basis in ("path", "timing") else attributed.call
    is_root = member.parent is None and not member.adopted_by
    is_agents_program = any(agent.is_program(member.exe, member.argv) for agent in known_agents().values())
    member.is_agent = member.call is None and (is_root or is_agents_program)


def _use(attributed: AttributedEvent, views: list[EventFields]) -> Use:
    protections = (fields.view.protection for fields in views if fields.view.is_protected)
    protection = next((one.name for one in protections if one), None)
    # A new address is worth a look even when it is the agent's own.
    is_routine = bool(views) and all(fields["Runtime"] and not fields.view.destination for fields in views)
    return Use(attributed.call_id, None, protection, is_routine)
