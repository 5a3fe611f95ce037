"""Adds to a session's summary the run that it is part of, and the grants that came and went during it."""

from functools import partial

from fencekernel.analysis.denials import DenialLog
from fencekernel.analysis.requests import RequestTally
from fencekernel.detect.context import Context
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.report import SessionSummary
from fencekernel.model.run import RunRecord
from fencekernel.model.sink import Ending, Sink
from fencekernel.policy.history import PolicyHistory
from fencekernel.policy.model import Policy


def follow_history(context: Context, history: PolicyHistory, base: Policy) -> None:
    """Have a session's events judged by the policy of their time."""
    context.policy, context.policy_at = base, partial(history.policy_at, base=base)
    if history.run:
        follow_run(context, history.run)


def follow_run(context: Context, run: RunRecord) -> None:
    context.has_own_network, context.label = True, run.label


class RunSummary(Sink):
    """A sink that must come before the recorder, which stores what this adds."""

    def __init__(self, context: Context, history: PolicyHistory, *, tries_runtimes: bool) -> None:
        self._context, self._history, self._requests = context, history, RequestTally()
        self._denials = (
            DenialLog(context.policy, tries_runtimes=tries_runtimes)
            if history.run and context.policy
            else None
        )
        self._summary: SessionSummary | None = None
        self._next_change: int | None = None

    def session_started(self, summary: SessionSummary) -> None:
        self._summary, summary.run = summary, self._history.run
        if summary.run:
            summary.uid, summary.user = summary.run.uid, summary.run.user

    def event(self, attributed: AttributedEvent) -> None:
        if self._next_change is None:
            self._next_change = self._history.first_relevant(attributed.event.time)
        self._add_changes()
        if self._denials:
            self._denials.add(self._context, attributed)
            self._requests.event(attributed)

    def _add_changes(self) -> None:
        changes = self._history.changes
        if self._summary and self._next_change is not None and self._next_change < len(changes):
            self._summary.changes += changes[self._next_change :]
            self._next_change = len(changes)

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        self._add_changes()
        if self._denials:
            summary.denials, summary.requests = self._denials.denials(), self._requests.requests()
