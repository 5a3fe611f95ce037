"""Runs the rules over one session's events and tool calls."""

import math
from dataclasses import replace
from heapq import heappop, heappush

from fencekernel.detect.baseline import BaselineCheck
from fencekernel.detect.coded_rules import FLOW, PROMPTED, UNTRACED, VIA_MODEL
from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import EventFields, fields_of, fields_of_call
from fencekernel.detect.findings import FindingSet
from fencekernel.detect.flows.judge import FlowJudge
from fencekernel.detect.matches import correlated, match_of, new_finding
from fencekernel.detect.provenance import Provenance
from fencekernel.detect.sigma.correlations import Hit, Tracker
from fencekernel.detect.sigma.index import index_of
from fencekernel.detect.sigma.load import Rule, RuleSet
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Finding
from fencekernel.model.session import SessionChanges, ToolCall

# A call is judged this long after it has returned, when its own events have been.
_CALL_DELAY_SECONDS = 2.0


class Detector:
    """Evaluates the rules on one session, and keeps its findings."""

    def __init__(self, rules: RuleSet, context: Context) -> None:
        self.context = context
        self.use(rules)
        self.findings = FindingSet()
        self.baseline = BaselineCheck(context)
        self._provenance = Provenance(context)
        self.flows = FlowJudge(context, self._provenance.passages)
        self._known_calls: set[str] = set()
        self._changes = SessionChanges(context.session)
        self._unjudged: set[str] = set()
        # A heap of when each call is due, with its id. A call whose end has changed is in it again.
        self._waiting: list[tuple[float, str]] = []
        self._next_due = math.inf
        # The first resource of each rule that is about a whole call.
        self._first_resources: dict[tuple[str, str | None], str] = {}
        self.refresh()

    def use(self, rules: RuleSet) -> None:
        self._index = index_of(tuple(rules.rules))
        self._trackers = [Tracker(rule, rule.correlation) for rule in rules.rules if rule.correlation]

    def refresh(self) -> None:
        """Take account of the calls and results that were added to the session."""
        changed = self._changes.calls()
        new = [call for call in changed if call.id not in self._known_calls]
        self._known_calls.update(call.id for call in new)
        self._unjudged.update(call.id for call in new)
        for call in changed:
            heappush(self._waiting, (_due(call), call.id))
        self._next_due = self._waiting[0][0] if self._waiting else math.inf
        self._provenance.passages.refresh(new)
        self.flows.returned.add_logged_reads(new)

    def feed(self, attributed: AttributedEvent) -> None:
        if attributed.event.time > self._next_due:
            self.check_calls(attributed.event.time)
        for fields in fields_of(attributed, self.context):
            self._evaluate(fields)
            for match, sender in self.flows.feed(fields):
                self._add(FLOW if match.rule == FLOW.name else VIA_MODEL, match, sender)
            if match_of_baseline := self.baseline.check(fields):
                self.findings.add(match_of_baseline)
        if attributed.event.kind == "exit":
            self.flows.tracker.processes.end(attributed.member)
        self.context.remember(attributed)

    def check_calls(self, now: float) -> None:
        """Judge the calls that returned a while before `now`, and the texts that the model had by then."""
        while self._waiting and self._waiting[0][0] <= now:
            due, name = heappop(self._waiting)
            call = self.context.session.calls[name]
            if name not in self._unjudged or due != _due(call):
                continue
            self._unjudged.remove(name)
            for fields in fields_of_call(call, self.context):
                self._evaluate(fields)
                if call.ran and (match := self.flows.check_fetch(fields)):
                    self._add(VIA_MODEL, match, fields)
            if call.ran and (match := self._provenance.check_call(call)):
                self._add(PROMPTED, match, None)
        self._next_due = self._waiting[0][0] if self._waiting else math.inf
        for match in self._provenance.suspicious_texts(now - _CALL_DELAY_SECONDS):
            self.findings.add(match)

    def _evaluate(self, fields: EventFields) -> None:
        matched = self._index.matching(fields)
        if not matched:
            return
        for rule in matched:
            if rule.alerts:
                self._add(rule, match_of(rule, fields), fields)
        for tracker in self._trackers:
            if any(part in matched for part in tracker.rule.parts):
                correlation = tracker.correlation
                counted = fields[correlation.counted_field] if correlation.counted_field else None
                hit = Hit(match_of(tracker.rule, fields), counted)
                group = tuple(fields[field] for field in correlation.group_by)
                for hits in tracker.feed(group, matched, hit):
                    self._add(tracker.rule, correlated(tracker.rule, hits), fields)

    def _add(self, rule: Rule, match: Finding, fields: EventFields | None) -> None:
        if fields is not None:
            self._provenance.explain(match, fields, may_raise=rule.is_built_in)
        if rule.about == "call" and match.tool_call:
            first = self._first_resources.setdefault((rule.name, match.tool_call), match.resource)
            if first != match.resource:
                return
        self.findings.add(match)

    def finish(self) -> None:
        """Judge the last calls, and the correlations whose windows were still open."""
        self.check_calls(math.inf)
        for tracker in self._trackers:
            for hits in tracker.finish():
                self.findings.add(correlated(tracker.rule, hits))

    def report_untraced(self, calls: list[ToolCall]) -> None:
        session = self.context.session.id
        for call in calls:
            finding = new_finding(UNTRACED, session, call.id, "is said to have run", call.subject, call.start)
            self.findings.add(replace(finding, confidence="medium", count=0))


def _due(call: ToolCall) -> float:
    return math.inf if call.end is None else call.end + _CALL_DELAY_SECONDS
