"""Prepares a report for display: masks its texts and makes them printable, for every format."""

import hashlib
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fencekernel.model.clock import rfc3339
from fencekernel.model.finding import Finding, Severity, rank
from fencekernel.model.report import Report, SessionSummary
from fencekernel.model.session import ToolCall
from fencekernel.report import wording
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

CAVEAT = "These are telemetry findings: leads to check, not verdicts. Nothing was blocked by them."
# What a command prints before the findings: headings, each with its lines.
Sections = Sequence[tuple[str, Sequence[str]]]


class StepView(NamedTuple):
    """One step of a flow, ready to show."""

    # Empty where it is the call of the step before.
    call: str
    program: str
    action: str
    resource: str

    @property
    def text(self) -> str:
        return " ".join(filter(None, self[1:]))


class FindingView(NamedTuple):
    """A finding's texts, ready to show."""

    finding: Finding
    severity: Severity
    title: str
    # What happened, in one line.
    what: str
    # The tool call, then each process.
    chain: list[str]
    reasons: list[str]
    records: str
    footer: str
    flow: list[StepView]
    # The content that seems to have asked for it, and an excerpt.
    prompt: tuple[str, str] | None
    # Its place among the report's findings, its date and time, and its session.
    number: int
    when: str
    session: str

    @property
    def anchor(self) -> str:
        """Names it in a page. Unlike its number, this stays the same while a session grows."""
        return hashlib.sha256(ascii(self.finding.id).encode()).hexdigest()[:12]

    @property
    def is_major(self) -> bool:
        return rank(self.severity) >= rank("medium")


class SessionView(NamedTuple):
    """A session's heading and its labelled facts, ready to show."""

    heading: str
    facts: list[tuple[str, str]]


class ReportView:
    """A report's sessions, findings, gaps and totals, ready to show."""

    def __init__(self, report: Report, *, masked: bool) -> None:
        self.report, self.masked = report, masked
        # Two logs may hold one session, as an agent's and our hook's do.
        self._calls: defaultdict[str, ChainMap[str, ToolCall]] = defaultdict(ChainMap)
        for summary in report.sessions:
            self._calls[summary.session.id].maps.insert(0, summary.session.calls)
        self.findings = [self._finding(finding, number) for number, finding in enumerate(report.findings)]
        self._by_call: dict[tuple[str, str | None], list[FindingView]] = {}
        for shown in self.findings:
            self._by_call.setdefault((shown.finding.session, shown.finding.tool_call), []).append(shown)
        self.gaps = [self.safe(self.prefix(gap.session) + wording.describe_gap(gap)) for gap in report.gaps]
        self.tally = f"Findings: {wording.severity_counts(report.findings)}"
        self.tally += f"; {len(report.suppressed)} suppressed" if report.suppressed else ""
        self.tally += f". Gaps: {len(report.gaps) or 'none'}."

    def safe(self, text: str, limit: int = 600) -> str:
        return printable(shorten(mask(text) if self.masked else text, limit))

    def findings_of(self, session: str, call: str | None) -> list[FindingView]:
        return self._by_call.get((session, call), [])

    def prefix(self, session: str | None) -> str:
        return f"{session}: " if session and len(self.report.sessions) > 1 else ""

    @property
    def sessions(self) -> list[SessionView]:
        return [self._session(summary) for summary in self.report.sessions]

    def _session(self, summary: SessionSummary) -> SessionView:
        session = summary.session
        facts = [("time", f"{rfc3339(session.start or 0)[:19]}Z to {rfc3339(session.end or 0)[:19]}Z")]
        if summary.owner:
            facts.append(("user", f"{summary.owner} on {summary.host}" if summary.host else summary.owner))
        if session.cwd:
            facts.append(("folder", session.cwd))
        for process in summary.processes:
            name = f" ({process.exe.rpartition('/')[2]})" if process.exe else ""
            where = f" on {process.node}" if process.node else ""
            why = f"{process.confidence} confidence: {process.evidence}"
            facts.append(("agent", f"pid {process.pid}{name}{where}, {why}"))
        if summary.run:
            facts.append(("run", wording.describe_run(summary.run)))
        for change in summary.changes:
            facts.append(("grant", f"{wording.clock(change.time)} {wording.describe_grant(change.grant)}"))
        if not session.has_log:
            rebuilt = "; its calls were rebuilt from the shells that it started" if session.calls else ""
            facts.append(("log", f"none, so what the user asked for is not known{rebuilt}"))
        facts.append(("seen", wording.activity(summary)))
        if len(self.report.sessions) > 1:
            active = [finding for finding in summary.findings if finding.suppressed is None]
            facts.append(("found", wording.severity_counts(active)))
        heading = f"Session {session.id} ({' '.join(filter(None, (session.agent, session.version)))})"
        return SessionView(self.safe(heading), [(key, self.safe(value)) for key, value in facts])

    def _finding(self, finding: Finding, number: int) -> FindingView:
        call = self._calls[finding.session].get(finding.tool_call or "")
        chain = [f"{call.id} {wording.describe_call(call, masked=self.masked)}" if call else "no tool call"]
        chain[0] = self.prefix(finding.session) + chain[0]
        if finding.call_basis == "pid-order":
            chain.append("parent not seen; tied to this call by the order of pids")
        for step in finding.chain:
            is_wrapper = step.argv == finding.chain[0].argv
            command = wording.describe_step(step, masked=self.masked, is_wrapper=is_wrapper)
            chain.append(f"pid {step.pid} {command}")
        ids = [event.id for event in finding.events[:4]]
        more = f" and {finding.count - len(ids):,} more" if ids and finding.count > len(ids) else ""
        basis = f" ({finding.basis})" if finding.basis else ""
        credit = f" by {finding.author}" if finding.author not in (None, "fencekernel") else ""
        footer = f"{finding.confidence} confidence{basis}, rule {finding.rule}{credit}"
        if finding.also:
            footer += f" (also {', '.join(other.rule for other in finding.also)})"
        prompt = None
        if by := finding.prompted_by:
            prompt = self.safe(" ".join(filter(None, (by.tool_call, by.source)))), self.safe(by.excerpt)
        return FindingView(
            finding=finding,
            severity=finding.severity,
            title=self.safe(finding.title),
            what=self.safe(f"{finding.action} {finding.resource}"),
            chain=[self.safe(step) for step in chain],
            reasons=[self.safe(reason) for reason in finding.reasons],
            records=", ".join(ids) + more,
            footer=self.safe(f"{wording.clock(finding.time)}, {footer}"),
            flow=self._flow(finding),
            prompt=prompt,
            number=number,
            when=wording.date_and_time(finding.time),
            session=self.safe(finding.session, 80),
        )

    def _flow(self, finding: Finding) -> list[StepView]:
        steps, previous = [], ""
        for step in finding.flow:
            call = step.tool_call or "no call"
            texts = ("" if call == previous else call, step.program or "", step.action, step.resource)
            steps.append(StepView(*(self.safe(text, 300) for text in texts)))
            previous = call
        return steps
