"""Prints the report as text. Untrusted text is passed to rich as `Text`, never as markup."""

import os
import sys
from collections import Counter
from typing import IO, Literal

from fencekernel.model.report import Denial
from fencekernel.report import wording
from fencekernel.report.timeline import CallActivity, Timeline, tree_lines
from fencekernel.report.view import CAVEAT, FindingView, ReportView, Sections, StepView
from fencekernel.text.display import plural

STYLES = {
    "critical": "bold white on red",
    "high": "bold red",
    "medium": "bold yellow",
    "low": "cyan",
    "info": "dim",
}
_MAX_MINOR_FINDINGS = 10
_MAX_DENIALS = 40
_DENIAL_RULES = ("apparmor-denial", "launcher-denial")


def colour_system() -> Literal["auto"] | None:
    # With NO_COLOR, rich would still send bold and dim.
    return None if os.environ.get("NO_COLOR") else "auto"


class Printer:
    """Prints indented lines: styled on a terminal, and plain elsewhere."""

    def __init__(self, file: IO[str] | None = None, width: int | None = None) -> None:
        """With a `width`, what goes to `file` is meant for a terminal."""
        self._file = file or sys.stdout
        self._console = None
        if not (width or self._file.isatty() or os.environ.get("FORCE_COLOR")):
            return
        # Importing rich takes longer than many commands do.
        from rich.console import Console

        self._console = Console(
            file=file,
            force_terminal=True if width else None,
            width=width,
            highlight=False,
            markup=False,
            emoji=False,
            color_system=colour_system(),
        )

    def line(self, *parts: str | tuple[str, str], indent: int = 0) -> None:
        if self._console is None:
            # One line stays one line for grep, and no time goes on layout.
            text = "".join(part if isinstance(part, str) else part[0] for part in parts)
            print(" " * indent + text, file=self._file)
        else:
            from rich.padding import Padding
            from rich.text import Text

            styled = Text.assemble(*parts, overflow="fold")
            self._console.print(Padding(styled, (0, 0, 0, indent), expand=False))

    def heading(self, *parts: str | tuple[str, str]) -> None:
        self.line()
        self.line(*parts)

    def finding(self, view: FindingView) -> None:
        self.heading((view.severity.upper(), STYLES[view.severity]), " ", (view.title, "bold"))
        for depth, step in enumerate(view.chain):
            self.line(("→ " if depth else "", "dim"), step, indent=2 + 2 * max(depth - 1, 0))
        self.line(("→ ", "dim"), (view.what, "bold"), indent=2 * len(view.chain))
        if view.prompt:
            self.line(("prompted by: ", "dim"), view.prompt[0], indent=2)
            self.line(("> ", "dim"), (view.prompt[1], "italic"), indent=4)
        self._flow(view.flow)
        for reason in view.reasons[1:]:
            self.line(("why: ", "dim"), reason, indent=2)
        self.line((view.footer, "dim"), indent=2)
        if view.records:
            self.line((f"records {view.records}", "dim"), indent=2)

    def _flow(self, steps: list[StepView]) -> None:
        if steps:
            self.line(("flow:", "dim"), indent=2)
        width = max((len(step.call) for step in steps), default=0)
        for number, step in enumerate(steps, 1):
            joint = "┌" if number == 1 else "└" if number == len(steps) else "├"
            self.line((f"{step.call:{width}} {joint} ", "dim"), step.text, indent=4)


def print_report(
    view: ReportView, timeline: Timeline | None, sections: Sections, *, everything: bool, file: IO[str] | None
) -> None:
    out = Printer(file)
    for title, lines in sections:
        out.line((view.safe(title), "bold"))
        for line in lines:
            out.line(view.safe(line), indent=2)
        out.line()
    sessions = view.sessions
    for session in sessions:
        out.line((session.heading, "bold"))
        for key, value in session.facts:
            out.line((f"{key:7}", "dim"), value, indent=2)
        if len(sessions) > 1:
            out.line()
    out.line((view.tally, "bold"))
    if view.findings:
        out.line((CAVEAT, "dim"))
    # The list of denials replaces these findings, unless they are about something grave.
    listed = _DENIAL_RULES if view.report.denials and not everything else ()
    findings = [
        shown
        for shown in view.findings
        if shown.finding.rule not in listed or shown.severity in ("high", "critical")
    ]
    if replaced := len(view.findings) - len(findings):
        out.line((f"The list of denials below stands for {replaced} of them (--all shows those too).", "dim"))
    minor = [finding for finding in findings if not (finding.is_major or everything)]
    for finding in findings[: len(findings) - len(minor)]:
        out.finding(finding)
    if minor:
        out.heading(("Lower findings", "bold"), (" (--all shows them in full)", "dim"))
        for finding in minor[:_MAX_MINOR_FINDINGS]:
            call = view.safe(view.prefix(finding.finding.session) + (finding.finding.tool_call or "no call"))
            severity = (finding.severity, STYLES[finding.severity])
            out.line(severity, f" {finding.title}: {finding.what}", (f" [{call}]", "dim"), indent=2)
        if len(minor) > _MAX_MINOR_FINDINGS:
            out.line(f"and {len(minor) - _MAX_MINOR_FINDINGS:,} more", indent=2)
    if view.report.suppressed:
        out.heading(("Suppressed", "bold"))
        for reason, count in Counter(finding.suppressed or "" for finding in view.report.suppressed).items():
            out.line(f"{count}: {view.safe(reason)}", indent=2)
    reached = Counter[str]()
    for request in view.report.requests:
        if request.outcome != "denied":
            reached[request.host or request.address or "?"] += request.times
    if reached:
        hosts = ", ".join(f"{host} ({times:,})" for host, times in reached.most_common())
        out.heading(("Allowed requests: ", "bold"), view.safe(hosts, 2000))
    if view.report.denials is not None:
        _print_denials(out, view, view.report.denials, everything=everything)
    if timeline:
        _print_timeline(out, view, timeline)
    if view.gaps:
        out.heading(("Gaps", "bold"), (" (what could not be seen)", "dim"))
        for gap in view.gaps:
            out.line(f"- {gap}", indent=2)


def _print_denials(out: Printer, view: ReportView, denials: list[Denial], *, everything: bool) -> None:
    out.line()
    if not denials:
        is_blind = any(gap.kind in ("lost", "rules") for gap in view.report.gaps)
        out.line(("Denials: none seen, but see the gaps." if is_blind else "Denials: none.", "bold"))
    for title, is_incidental in (("Denials", False), ("Denials that programs usually do without", True)):
        group = [denial for denial in denials if denial.incidental == is_incidental]
        shown = group if everything else group[: _MAX_MINOR_FINDINGS if is_incidental else _MAX_DENIALS]
        if group:
            out.line((title, "bold"))
        for denial in shown:
            notes = (denial.program, denial.tool_call, f"{denial.count:,} times" if denial.count > 1 else "")
            what = (view.safe(f"{denial.action} {denial.resource}"), "" if is_incidental else "bold")
            out.line(what, (view.safe(f" ({', '.join(filter(None, notes))})"), "dim"), indent=2)
            if denial.protection or not denial.fix or denial.action in ("connect", "call"):
                out.line(("because: ", "dim"), view.safe(denial.reason), indent=4)
            if denial.fix and not denial.protection:
                out.line(("fix: ", "dim"), view.safe(denial.fix, 4400), indent=4)
        if len(group) > len(shown):
            out.line(f"and {len(group) - len(shown):,} more (--all lists them)", indent=2)


def _print_timeline(out: Printer, view: ReportView, timeline: Timeline) -> None:
    for session in (summary.session for summary in view.report.sessions):
        out.heading((view.safe(f"Timeline of {session.id}"), "bold"))
        major = [shown for shown in view.findings if shown.is_major and shown.finding.session == session.id]
        for call, caused in timeline.entries(session):
            if call:
                when = wording.clock(call.start)
                title = f"{call.id} {wording.describe_call(call, masked=view.masked)}"
            else:
                when, title = " " * 8, "no tool call: the agent's own activity"
            status = f", {call.status}" if call and call.status != "ok" else ""
            counts = f" ({plural(caused.kinds.total(), 'event')}{status})"
            out.line((f"{when} ", "dim"), (view.safe(title), "bold"), (counts, "dim"), indent=2)
            for shown in major:
                if shown.finding.tool_call == (call.id if call else None):
                    severity = (shown.severity.upper(), STYLES[shown.severity])
                    out.line(severity, f" {shown.title}: {shown.what}", indent=11)
            if call:
                _print_processes(out, view, caused, view.findings_of(session.id, call.id))
            else:
                out.line((plural(caused.shown + caused.hidden, "process"), "dim"), indent=11)


def _print_processes(
    out: Printer, view: ReportView, caused: CallActivity, findings: list[FindingView]
) -> None:
    for depth, node, flagged, actions in tree_lines(caused, [shown.finding for shown in findings]):
        indent = 11 + 2 * depth
        reads = f"read {plural(node.reads, 'file')}" if node.reads else ""
        notes = ", ".join(filter(None, (node.note, reads)))
        command = view.safe(f"pid {node.pid} {node.command}")
        out.line(command, (f" ({notes})" if notes else "", "dim"), indent=indent)
        for shown in (findings[number] for number in flagged):
            note = f" ({shown.severity}, {shown.finding.confidence} confidence)"
            out.line(("! ", STYLES[shown.severity]), shown.what, (note, "dim"), indent=indent + 2)
        for action in actions:
            out.line(("· ", "dim"), view.safe(action), indent=indent + 2)
        if node.more_actions:
            out.line(("· ", "dim"), f"and {node.more_actions:,} more", indent=indent + 2)
    if caused.hidden:
        out.line(f"and {plural(caused.hidden, 'more process')}", indent=11)
