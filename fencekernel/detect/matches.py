"""Describes one rule's match as a finding, with its severity, confidence and reasons."""

from dataclasses import replace
from functools import reduce

from fencekernel.detect.fields import intent
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.findings import MAX_EVENTS
from fencekernel.detect.severity import weigh
from fencekernel.detect.sigma.correlations import Hit
from fencekernel.detect.sigma.load import Rule
from fencekernel.model.attribution import AttributedEvent, Member, weaker
from fencekernel.model.finding import SEVERITIES, Finding, Step, rank

_MAX_CHAIN_LENGTH = 12
UNSURE_FOLDER = "the folder is the likeliest one: the name was opened through a copied descriptor"


def new_finding(
    rule: Rule,
    session: str,
    call: str | None,
    action: str,
    resource: str,
    time: float,
    by: AttributedEvent | None = None,
) -> Finding:
    """Return a finding at the rule's own level. `by` is the event that it is about, if one is known."""
    reasons = [f"rule ({rule.level}): {rule.description or rule.title}"]
    found = Finding(rule.name, rule.title, rule.level, "high", session, call, resource, reasons, time, action)
    found.author, found.tags, found.count = rule.author, rule.tags, 1
    if by and by.event.source != "log":
        found.time, found.basis, found.call_basis = by.event.time, by.basis, by.call_basis
        found.chain, found.events = _chain_to(by.member), [by.event]
    return found


def _chain_to(member: Member) -> list[Step]:
    """Return the processes from the call's own shell, or else from the agent, down to `member`."""
    steps: list[Step] = []
    process: Member | None = member
    while process and process.call is member.call and len(steps) < _MAX_CHAIN_LENGTH:
        steps.append(Step(process.pid, process.exe, process.argv))
        process = process.parent
    return steps[::-1]


def match_of(rule: Rule, fields: EventFields) -> Finding:
    """Return the finding of a rule that matched this event."""
    view = fields.view
    attributed, event = view.attributed, view.event
    severity, reasons = weigh(rule.level, rule.factors, fields)
    if view.protection and view.is_protected:
        reasons.append(f"protection {view.protection.name}: {view.protection.summary}")
    if event.outcome == "denied":
        reasons.append(f"refused: {event.refusal.message}" if event.refusal else "AppArmor refused it")
    if fields["Refused"] and (call := intent.refused_call(view)):
        reasons.append(f"the call {call.id} asked for this and was refused")
    if fields["Manifest"] == "denied" and (decision := intent.decision(view)):
        reasons.append(f"manifest: {decision.reason}")
    if event.path_unsure:
        reasons.append(UNSURE_FOLDER)
    # An inferred call or path lowers the confidence.
    is_call_inferred = attributed.call_basis in ("pid-order", "timing")
    is_inferred = is_call_inferred or event.path_inferred or not event.path_resolved
    action, resource = view.action, view.resource
    if dropped := intent.dropped(view):
        resource = dropped[0]
    elif rule.about in ("process", "program") and event.kind != "exec":
        resource = view.exe or resource
    action = {"process": "kept running as", "program": "ran"}.get(rule.about, action)
    found = new_finding(
        rule, attributed.session, attributed.call_id, action, resource, event.time, attributed
    )
    found.severity = severity
    found.confidence = weaker(attributed.confidence, "medium" if is_inferred else "high")
    found.reasons += reasons
    # Other people's rules keep findings of their own, since each has its author and its meaning.
    found.act = view.act if rule.is_built_in and rule.about != "process" else None
    return found


def correlated(rule: Rule, hits: list[Hit]) -> Finding:
    """Return a correlation's finding: about its last match, with the lowest confidence of them all."""
    parts = [hit.finding for hit in hits]
    last = parts[-1]
    events = list({event.id: event for part in parts for event in part.events}.values())
    reasons = list(dict.fromkeys(reason for part in parts for reason in part.reasons))
    severity = min((part.severity for part in parts), key=rank)
    if rule.correlation and rule.correlation.kind.startswith("temporal"):
        reasons += [f"with it: {part.action} {part.resource}" for part in parts[:-1]]
        # Each step's factors count.
        score = rank(rule.level) + sum(rank(part.severity) - rank(rule.level) for part in parts)
        severity = SEVERITIES[max(min(score, len(SEVERITIES) - 1), min(rank(rule.level), 1))]
    else:
        reasons.append(f"{len(parts)} matches in {last.time - parts[0].time:.0f} s")
    found = replace(last, severity=severity, reasons=reasons, events=events[-MAX_EVENTS:], count=len(events))
    found.confidence = reduce(weaker, (part.confidence for part in parts))
    return found
