"""Runs the rules over one session's events, and merges their matches into findings."""

from collections import Counter
from dataclasses import replace
from functools import reduce

from fencekernel.detect.context import Context
from fencekernel.detect.fields import intent
from fencekernel.detect.fields.table import EventFields, fields_of
from fencekernel.detect.severity import weigh
from fencekernel.detect.sigma.correlations import Hit, Tracker
from fencekernel.detect.sigma.load import Rule, RuleSet, built_in_rule
from fencekernel.detect.sigma.values import index_key
from fencekernel.model.attribution import CONFIDENCES, AttributedEvent, Member, weaker
from fencekernel.model.finding import SEVERITIES, Finding, FindingKey, Severity, Step, rank
from fencekernel.model.session import ToolCall

# Past this, a rule's further resources under one call and severity share a finding.
MAX_RESOURCES = 50
MAX_EVENTS = 20
_MAX_CHAIN_LENGTH = 12
OTHER_RESOURCES = "(other resources)"
UNTRACED = built_in_rule(
    "call-without-trace",
    "low",
    "A logged command left no trace",
    "The audit log covers this call, and has no exec for its command. The agent's log may be false, or the "
    "command ran elsewhere.",
    "owasp.ast09 attack.defense-evasion attack.t1070",
)


class RuleIndex:
    """Finds the few rules that could match an event, by the field values that they require."""

    def __init__(self, rules: list[Rule]) -> None:
        self._rules = [rule for rule in rules if rule.predicate]
        self._by_categories: dict[tuple[str, ...], tuple[list[Rule], dict[str, dict[str, list[Rule]]]]] = {}

    def candidates(self, fields: EventFields) -> list[Rule]:
        always, guarded = self._by_categories.get(fields.categories) or self._build(fields.categories)
        found = always
        for field, rules in guarded.items():
            actual = fields[field]
            if actual is not None:
                for value in actual if isinstance(actual, frozenset) else (actual,):
                    if more := rules.get(index_key(value)):
                        found = list(dict.fromkeys(found + more))
        return found

    def _build(self, categories: tuple[str, ...]) -> tuple[list[Rule], dict[str, dict[str, list[Rule]]]]:
        always, guarded = self._by_categories[categories] = [], {}
        for rule in self._rules:
            if rule.category in categories and rule.predicate:
                if not rule.predicate.guard:
                    always.append(rule)
                for field, key in rule.predicate.guard or ():
                    guarded.setdefault(field, {}).setdefault(key, []).append(rule)
        return always, guarded


class Detector:
    """Evaluates the rules on one session's events, and keeps its findings."""

    def __init__(self, rules: RuleSet, context: Context) -> None:
        self.context = context
        self.use(rules)
        self.findings: dict[FindingKey, Finding] = {}
        self._resources: Counter[tuple[str, str | None, Severity]] = Counter()

    def use(self, rules: RuleSet) -> None:
        self._index = RuleIndex(rules.rules)
        self._trackers = [Tracker(rule, rule.correlation) for rule in rules.rules if rule.correlation]

    def feed(self, attributed: AttributedEvent) -> list[Finding]:
        """Return the findings that are new, or more severe than they were."""
        updates = []
        for fields in fields_of(attributed, self.context):
            rules = self._index.candidates(fields)
            matched = [rule for rule in rules if rule.predicate and rule.predicate.holds(fields)]
            if not matched:
                continue
            updates += [self._merge(_finding(rule, fields)) for rule in matched if rule.alerts]
            for tracker in self._trackers:
                if any(part in matched for part in tracker.rule.parts):
                    correlation = tracker.correlation
                    counted = fields[correlation.counted_field] if correlation.counted_field else None
                    hit = Hit(_finding(tracker.rule, fields), counted)
                    group = tuple(fields[field] for field in correlation.group_by)
                    for hits in tracker.feed(group, matched, hit):
                        updates.append(self._merge(_combined(tracker.rule, hits)))
        self.context.remember(attributed)
        return [finding for finding in updates if finding]

    def finish(self) -> list[Finding]:
        """Return the findings of the correlations whose windows were still open."""
        found = (_combined(tracker.rule, hits) for tracker in self._trackers for hits in tracker.finish())
        return list(filter(None, map(self._merge, found)))

    def report_untraced(self, calls: list[ToolCall]) -> list[Finding]:
        session, updates = self.context.session.id, []
        for call in calls:
            finding = new_finding(UNTRACED, session, call.id, "is said to have run", call.subject, call.start)
            updates.append(self._merge(replace(finding, confidence="medium", count=0)))
        return [finding for finding in updates if finding]

    def _merge(self, finding: Finding) -> Finding | None:
        """Merge `finding` with an earlier one of the same key. Return it if it is new or more severe."""
        key = finding.key
        if key not in self.findings:
            group = (finding.rule, finding.tool_call, finding.severity)
            if self._resources[group] >= MAX_RESOURCES:
                finding.resource = OTHER_RESOURCES
                key = (finding.rule, finding.tool_call, f"\0{finding.severity}")
            else:
                self._resources[group] += 1
        known = self.findings.setdefault(key, finding)
        if known is finding:
            return finding
        is_worse = _importance(finding) > _importance(known)
        kept, other = (finding, known) if is_worse else (known, finding)
        seen = {event.id for event in kept.events}
        kept.count += other.count - sum(event.id in seen for event in other.events)
        kept.events = (kept.events + [event for event in other.events if event.id not in seen])[:MAX_EVENTS]
        self.findings[key] = kept
        return kept if is_worse else None


def _importance(finding: Finding) -> tuple[int, int]:
    return rank(finding.severity), CONFIDENCES.index(finding.confidence)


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
    if by:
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


def _finding(rule: Rule, fields: EventFields) -> Finding:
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
    # An inferred call or path lowers the confidence.
    is_call_inferred = attributed.call_basis in ("pid-order", "timing")
    is_inferred = is_call_inferred or event.path_inferred or not event.path_resolved
    resource = (view.exe or view.resource) if rule.about_process else view.resource
    if dropped := intent.dropped(view):
        resource = dropped[0]
    action = "kept running as" if rule.about_process else view.action
    found = new_finding(
        rule, attributed.session, attributed.call_id, action, resource, event.time, attributed
    )
    found.severity = severity
    found.confidence = weaker(attributed.confidence, "medium" if is_inferred else "high")
    found.reasons += reasons
    return found


def _combined(rule: Rule, hits: list[Hit]) -> Finding:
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
