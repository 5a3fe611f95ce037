"""A report as a person reads it: every text masked and printable, whichever format shows it."""

from collections.abc import Sequence
from typing import NamedTuple

from fencekernel.model.clock import rfc3339
from fencekernel.model.finding import Finding, Severity
from fencekernel.model.report import Report
from fencekernel.report import wording
from fencekernel.text.display import plural, printable, shorten
from fencekernel.text.masking import mask

CAVEAT = "These are telemetry findings: leads to check, not verdicts. Nothing was blocked by them."
# What a command has to say before the findings: headings, each with its lines.
Sections = Sequence[tuple[str, Sequence[str]]]


class FindingView(NamedTuple):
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


class SessionView(NamedTuple):
    heading: str
    facts: list[tuple[str, str]]


class ReportView:
    def __init__(self, report: Report, *, masked: bool) -> None:
        self.report, self.masked = report, masked
        self._calls = {
            (each.session.id, call.id): call
            for each in report.sessions
            for call in each.session.calls.values()
        }
        self.findings = [self._finding(finding) for finding in report.findings]
        self.gaps = [self.safe(self._about(gap.session) + wording.describe_gap(gap)) for gap in report.gaps]
        self.tally = f"Findings: {wording.severity_counts(report.findings)}"
        self.tally += f"; {len(report.suppressed)} suppressed" if report.suppressed else ""
        self.tally += f". Gaps: {len(report.gaps) or 'none'}."

    def safe(self, text: str, limit: int = 600) -> str:
        return printable(shorten(mask(text) if self.masked else text, limit))

    def _about(self, session: str | None) -> str:
        return f"{session}: " if session and len(self.report.sessions) > 1 else ""

    @property
    def sessions(self) -> list[SessionView]:
        views = []
        for summary in self.report.sessions:
            session = summary.session
            facts = [("time", f"{rfc3339(session.start or 0)[:19]}Z to {rfc3339(session.end or 0)[:19]}Z")]
            facts += [("folder", session.cwd)] if session.cwd else []
            for process in summary.processes:
                name = f" ({process.exe.rpartition('/')[2]})" if process.exe else ""
                where = f" on {process.node}" if process.node else ""
                facts.append(
                    (
                        "agent",
                        f"pid {process.pid}{name}{where}, {process.confidence} confidence: "
                        f"{process.evidence}",
                    )
                )
            facts.append(
                ("seen", f"{plural(len(session.calls), 'tool call')}, {wording.event_counts(summary)}")
            )
            heading = f"Session {session.id} ({' '.join(filter(None, (session.agent, session.version)))})"
            views.append(SessionView(self.safe(heading), [(key, self.safe(value)) for key, value in facts]))
        return views

    def _finding(self, finding: Finding) -> FindingView:
        call = self._calls.get((finding.session, finding.tool_call or ""))
        chain = [f"{call.id} {wording.describe_call(call, masked=self.masked)}" if call else "no tool call"]
        chain[0] = self._about(finding.session) + chain[0]
        if finding.call_basis == "pid-order":
            chain.append("parent not seen; tied to this call by the order of pids")
        for step in finding.chain:
            is_wrapper = step.argv == finding.chain[0].argv
            chain.append(
                f"pid {step.pid} {wording.describe_step(step, masked=self.masked, is_wrapper=is_wrapper)}"
            )
        ids = [event.id for event in finding.events[:4]]
        more = f" and {finding.count - len(ids):,} more" if finding.count > len(ids) else ""
        footer = [
            f"{finding.confidence} confidence" + (f" ({finding.basis})" if finding.basis else ""),
            f"rule {finding.rule}",
        ]
        footer[1] += f" by {finding.author}" if finding.author not in (None, "fencekernel") else ""
        return FindingView(
            finding,
            finding.severity,
            self.safe(finding.title),
            self.safe(f"{finding.action} {finding.resource}"),
            [self.safe(step) for step in chain],
            [self.safe(reason) for reason in finding.reasons],
            ", ".join(ids) + more,
            self.safe(", ".join([wording.clock(finding.time), *footer])),
        )
