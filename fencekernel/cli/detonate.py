"""`fencekernel detonate`"""

import json
import os
import sys
from typing import Any
from urllib.parse import quote

import click

from fencekernel.cli.launching import open_result, write_result
from fencekernel.cli.options import judging_options
from fencekernel.cli.output import say
from fencekernel.cli.reporting import exit_at_findings, fail_on_option
from fencekernel.cli.rules import read_judging
from fencekernel.model.errors import CannotSeeError, InputError
from fencekernel.report.timeline import Timeline
from fencekernel.report.view import ReportView
from fencekernel.skills.bundle import read_bundle
from fencekernel.skills.detonate import detonation, report, skill_rules
from fencekernel.skills.detonate.capabilities import read_baseline
from fencekernel.skills.detonate.script_runner import ScriptLimits
from fencekernel.skills.inspection import read_bundled_manifest

_MEGABYTES = click.IntRange(1, 1 << 20)


@click.command()
@click.argument("path", metavar="SKILL_DIR")
@click.option(
    "--command", "commands", metavar="TEXT", multiple=True, help="Run this shell command, not each script."
)
@click.option("--format", "form", type=click.Choice(["text", "json", "sarif", "html"]), default="text")
@fail_on_option
@click.option("--baseline", metavar="FILE", help="Flag what this earlier JSON report's run did not use.")
@click.option("--emit-manifest", metavar="FILE", help="Draft a manifest from what it did, in this new file.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    show_default=True,
    help="Seconds for each script.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    help="Seconds more for what it leaves.",
)
@click.option("--memory", type=_MEGABYTES, default=1024, show_default=True, help="Its limit, in MB.")
@click.option("--disk", type=_MEGABYTES, default=256, show_default=True, help="Its limit, in MB.")
@click.option(
    "--processes", type=click.IntRange(1, 1 << 20), default=256, show_default=True, help="Its limit."
)
@judging_options
def detonate(path: str, commands: tuple[str, ...], form: str, **options: Any) -> None:
    """Run a skill's scripts among decoy secrets, with a sinkhole for a network, and give a verdict.

    The skill shares this host's kernel, so use a throwaway machine for one that is known to be hostile.
    Exit 1 at --fail-on, and else 3 if the result is incomplete.

    \b
    Example:
      sudo fencekernel detonate samples/skills/word-count --fail-on high
    """
    bundle, judging = read_bundle(path), read_judging(options, skill_rules.ALL)
    if not (
        read_bundled_manifest(bundle) or bundle.scripts or commands or bundle.content("SKILL.md") is not None
    ):
        raise InputError("holds no SKILL.md, manifest or script", source=path, hint="name a skill's folder")
    baseline = read_baseline(options["baseline"]) if options["baseline"] else None
    emitted = options["emit_manifest"]
    if emitted and os.path.isfile(emitted) and os.path.getsize(emitted):
        raise InputError("exists already", source=emitted, hint="name a new file")
    if os.geteuid() != 0:
        raise InputError(
            "only root can detonate a skill", hint="run it with sudo; `fencekernel inspect` needs none"
        )
    file = open_result(emitted) if emitted else None
    limits = ScriptLimits(
        options["timeout"],
        options["grace"],
        options["memory"] << 20,
        options["processes"],
        options["disk"] << 20,
    )
    timeline, steps = Timeline(masked=True), report.ScriptTimeline()
    listeners = [timeline.add, steps.add]
    if form == "html":
        from fencekernel.report.html import EventTable, html_pieces

        listeners.append((table := EventTable(masked=True)).add)
    result = detonation.detonate(bundle, commands, limits, judging, baseline, listeners, say)
    view = ReportView(result.report, masked=True)
    if form == "json":
        print(json.dumps(report.result_object(result, steps), indent=2))
    elif form == "sarif":
        print(json.dumps(_sarif(result, view), indent=2))
    elif form == "html":
        sys.stdout.writelines(html_pieces(view, timeline, table, report.sections(result)))
    else:
        _print(result, view, timeline)
    if file:
        write_result(file, emitted, result.drafted_manifest())
    exit_at_findings(result.report, options["fail_on"])
    click.get_current_context().exit(0 if result.is_complete else CannotSeeError.exit_code)


def _sarif(result: detonation.DetonationResult, view: ReportView) -> dict[str, Any]:
    from fencekernel.report.sarif import sarif_object

    whole, bundle = sarif_object(view), result.bundle
    (run,) = whole["runs"]
    run["properties"] = {"verdict": result.verdict, "complete": result.is_complete}
    run["invocations"][0]["executionSuccessful"] = result.is_complete
    for finding, each in zip(
        (*result.report.findings, *result.report.suppressed), run["results"], strict=True
    ):
        if (name := finding.tool_call or finding.resource) in (*bundle.files, *bundle.links):
            each["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] = quote(
                bundle.located(name), errors="replace"
            )
    return whole


def _print(result: detonation.DetonationResult, view: ReportView, timeline: Timeline) -> None:
    from fencekernel.report.text import Printer, print_report

    out = Printer()
    for title, lines in report.sections(result):
        out.line((view.safe(title), "bold"))
        for line in lines:
            out.line(view.safe(line), indent=2)
        out.line()
    print_report(view, timeline, everything=False)
