"""Prints a report in the chosen format."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

import click

from fencekernel.cli.options import collect, fail_on_option, format_option, option_group
from fencekernel.cli.output import print_json, show_gaps
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.codec import attributed_line
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report
from fencekernel.model.sink import Sink
from fencekernel.report.timeline import Timeline
from fencekernel.report.view import ReportView, Sections

FORMATS = ("text", "json", "events", "sarif", "html", "markdown", "ocsf")


class Reporter(Sink):
    """Gathers what its format needs while the events pass, and then prints the report."""

    def __init__(
        self, form: str = "text", *, no_mask: bool = False, timeline: bool = False, everything: bool = False
    ) -> None:
        self.form, self._masked, self._everything = form, not no_mask, everything
        needs_timeline = form == "html" or (timeline and form == "text")
        self._timeline = Timeline(masked=self._masked) if needs_timeline else None
        self._table = None
        # A format's module is imported only if it is used: rich and Jinja each take a while.
        if form == "html":
            from fencekernel.report.html import EventTable

            self._table = EventTable(masked=self._masked)

    @property
    def needs_events(self) -> bool:
        return self.form == "events" or self._timeline is not None

    def event(self, attributed: AttributedEvent) -> None:
        if self.form == "events":
            sys.stdout.write(attributed_line(attributed, masked=self._masked) + "\n")
        if self._timeline:
            self._timeline.event(attributed)
        if self._table:
            self._table.event(attributed)

    def print(
        self,
        report: Report,
        sections: Sections = (),
        file: IO[str] | None = None,
        altered: Sequence[str] = (),
    ) -> None:
        """`sections` come before the findings in text and HTML. Text goes to `file`, if one is given.

        What was `altered` in the evidence comes first in every format, since a report may be sent on.
        """
        warning = [("Altered evidence: do not rely on this report", list(altered))] if altered else []
        sections = [*warning, *sections]
        first = [Gap("evidence", f"altered evidence: {problem}") for problem in altered]
        report = replace(report, gaps=first + report.gaps)
        view = ReportView(report, masked=self._masked)
        if self.form == "text":
            from fencekernel.report.text import print_report

            print_report(view, self._timeline, sections, everything=self._everything, file=file)
        elif self.form == "json":
            print_json(report.to_dict(masked=self._masked))
        elif self.form == "sarif":
            from fencekernel.report.sarif import sarif_object

            print_json(sarif_object(view))
        elif self.form == "markdown":
            from fencekernel.report.markdown import markdown_lines

            print("\n".join(markdown_lines(view, warning)))
        elif self._table and self._timeline:
            from fencekernel.report.html import html_pieces

            sys.stdout.writelines(html_pieces(view, self._timeline, self._table, sections))
        else:
            if self.form == "ocsf":
                from fencekernel.report.ocsf import ocsf_object

                for finding, summary in report.with_sessions():
                    print(json.dumps(ocsf_object(finding, summary, masked=self._masked)))
            sys.stdout.flush()
            show_gaps(report.gaps)


report_options = option_group(
    format_option(*FORMATS[2:]),
    click.option("--timeline", is_flag=True, help="In text, also show each call with what it caused."),
    click.option("--all", "everything", is_flag=True, help="In text, show low and info findings in full."),
    fail_on_option,
    collect("reporter", Reporter),
)
