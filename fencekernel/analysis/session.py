"""Turns a session's events into findings: attribute, detect, finish."""

import math
from collections.abc import Sequence

from fencekernel.correlate.attribute import Attributor
from fencekernel.correlate.calls import CallIndex
from fencekernel.correlate.correlator import LOOKAHEAD, Correlator
from fencekernel.correlate.coverage import Coverage
from fencekernel.correlate.processes import Process
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.detect.detector import Detector
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Ending, Sink


class SessionAnalysis:
    """Attributes one session's events, runs the rules on them, and passes the results to sinks.

    `correlate` and `test` feed it from a finished log, `tail` and `run` as events happen, and `detonate`
    script by script. The caller adds the agent's processes to `correlator.families` as it finds them.
    """

    def __init__(
        self,
        context: Context,
        detection: DetectionConfig,
        sinks: Sequence[Sink],
        *,
        calls: CallIndex | None = None,
        is_live: bool = False,
    ) -> None:
        self.session, self.context, self.detection, self.sinks = context.session, context, detection, sinks
        self.calls = calls or CallIndex(self.session)
        self.attributor = Attributor(self.calls, context.home, is_live=is_live)
        self.correlator = Correlator(self.attributor)
        self.detector = Detector(detection.rules, context)
        self.coverage = Coverage(self.session)
        self.summary = SessionSummary(self.session, [], context.home)
        self.has_events = False

    def refresh(self) -> None:
        """Take account of calls that were added to the session."""
        self.calls.refresh()
        self.context.refresh()
        self.detector.refresh()

    def feed(self, event: Event, process: Process) -> None:
        """Queue an event of any process on the host. It is analysed once later events have arrived."""
        if self.correlator.add(event, process):
            self.drain(keep=LOOKAHEAD)

    def drain(self, *, keep: int = 0) -> None:
        """Analyse the queued events, except the last `keep`."""
        for attributed in self.correlator.release(keep=keep):
            self.analyse(attributed)

    def analyse(self, attributed: AttributedEvent) -> None:
        if self.context.policy_at:
            self.context.policy = self.context.policy_at(attributed.event.time)
        self.coverage.count(attributed)
        self.summary.count(attributed)
        if not self.has_events:
            self._start(attributed.event)
        self.detector.feed(attributed)
        for sink in self.sinks:
            sink.event(attributed)
        self._publish()

    def _start(self, first: Event) -> None:
        self.has_events = True
        summary, actor, time = self.summary, first.actor, first.time
        summary.uid, summary.host = actor.uid, first.node or self.context.host
        summary.user = actor.user or self.context.user or ("root" if actor.uid == 0 else None)
        own = self.summary.capabilities = self.detector.baseline.own
        own.time = own.time or time
        stored = (other for sink in self.sinks for other in sink.stored_capabilities())
        self.detector.baseline.earlier = own.baseline_among(stored)
        for sink in self.sinks:
            sink.session_started(self.summary)

    def judge_calls(self, now: float) -> None:
        """Run the rules on the calls that have returned. Every event before `now` must have been analysed."""
        if self.has_events:
            self.detector.check_calls(now)
            self._publish()

    def findings(self) -> list[Finding]:
        return self.detector.findings.all(self.detection.mark_suppressed)

    def check_calls(self, before: float = math.inf) -> None:
        """Report the shell calls that ended before this time, and that left no trace in the log."""
        self.detector.report_untraced(self.coverage.untraced(self.attributor.shells, before))
        self._publish()

    def finish(self, ending: Ending = "ended", more: Sequence[Finding] = ()) -> SessionSummary:
        """Return the summary with its findings. `more` are those that the caller made without a rule."""
        self.drain()
        if ending == "ended":
            self.detector.finish()
            self.check_calls()
        for finding in more:
            self.detection.mark_suppressed(finding)
        self.summary.findings = [*self.findings(), *more]
        if forgotten := self.detector.flows.tracker.forgotten:
            message = "files and processes that may hold a secret were too many to follow"
            self.summary.gaps.append(Gap("limit", message, forgotten, session=self.session.id))
        if self.has_events:
            for sink in self.sinks:
                sink.session_ended(self.summary, ending)
        return self.summary

    def _publish(self) -> None:
        for finding in self.detector.findings.take_changed(self.detection.mark_suppressed):
            for sink in self.sinks:
                sink.finding(finding)
