"""Chooses a report's format: what it gathers while events pass, and how it is printed."""

import json
import sys

import click

from fencekernel.cli.options import Callback
from fencekernel.cli.output import show_gaps
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Severity, rank
from fencekernel.model.report import Report
from fencekernel.report.report_json import attributed_line, report_object
from fencekernel.report.timeline import Timeline
from fencekernel.report.view import ReportView

FORMATS = ("text", "json", "events", "sarif", "html", "markdown", "ocsf")
fail_on_option = click.option(
    "--fail-on", type=click.Choice(["low", "medium", "high", "critical"]), help="Exit 1 at such a finding."
)


def report_options(command: Callback) -> Callback:
    for option in (
        fail_on_option,
        click.option(
            "--all", "everything", is_flag=True, help="In text, show low and info findings in full."
        ),
        click.option("--timeline", is_flag=True, help="In text, also show each call with what it caused."),
        click.option("--format", "form", type=click.Choice(FORMATS), default="text"),
    ):
        command = option(command)
    return command


def exit_at_findings(report: Report, least: Severity | None) -> None:
    if least and any(rank(finding.severity) >= rank(least) for finding in report.findings):
        click.get_current_context().exit(1)


class Reporter:
    def __init__(self, form: str, *, masked: bool, timeline: bool = False, everything: bool = False) -> None:
        self._form, self._masked, self._everything = form, masked, everything
        self._timeline = Timeline(masked=masked) if form == "html" or (timeline and form == "text") else None
        self._table = None
        if form == "html":
            from fencekernel.report.html import EventTable

            self._table = EventTable(masked=masked)

    def add(self, attributed: AttributedEvent) -> None:
        if self._form == "events":
            sys.stdout.write(attributed_line(attributed, masked=self._masked) + "\n")
        if self._timeline:
            self._timeline.add(attributed)
        if self._table:
            self._table.add(attributed)

    def finish(self, report: Report) -> None:
        """A format's module is imported only if it is used: rich and Jinja each take a while."""
        view = ReportView(report, masked=self._masked)
        if self._form == "text":
            from fencekernel.report.text import print_report

            print_report(view, self._timeline, everything=self._everything)
        elif self._form == "json":
            print(json.dumps(report_object(report, masked=self._masked), indent=2))
        elif self._form == "sarif":
            from fencekernel.report.sarif import sarif_object

            print(json.dumps(sarif_object(view), indent=2))
        elif self._form == "markdown":
            from fencekernel.report.markdown import markdown_lines

            print("\n".join(markdown_lines(view)))
        elif self._table and self._timeline:
            from fencekernel.report.html import html_pieces

            sys.stdout.writelines(html_pieces(view, self._timeline, self._table))
        else:
            from fencekernel.report.ocsf import ocsf_object

            for finding in (*report.findings, *report.suppressed) if self._form == "ocsf" else ():
                print(json.dumps(ocsf_object(finding, masked=self._masked)))
            sys.stdout.flush()
            show_gaps(report.gaps)
