"""`fencekernel run`"""

import json
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from fencekernel.cli.launching import (
    failures_as_125,
    later_judging,
    make_plan,
    open_result,
    variable_options,
    write_result,
)
from fencekernel.cli.options import judging_options, manifest_options
from fencekernel.cli.output import warn
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.resolve import LauncherGrants
from fencekernel.run.runner import ConfinedRun, RunResult

if TYPE_CHECKING:
    from fencekernel.report.timeline import Timeline
    from fencekernel.run.analysis import Listener


@click.command()
@click.argument("path", metavar="MANIFEST")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@manifest_options
@variable_options
@click.option("--report", metavar="FILE", help="Also write the report here, as JSON.")
@click.option("--record", metavar="DIR", help="Store the session's events here, for report, diff and learn.")
@click.option("--key", metavar="FILE", help="Sign what is recorded with this private key.")
@click.option(
    "--session", metavar="PATH", multiple=True, help="The log or folder of an agent that we do not know."
)
@judging_options
@click.option("--timeline", is_flag=True, help="Also show each call with what it caused.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and denial in full.")
@click.option("-q", "--quiet", is_flag=True, help="Print no report.")
def run(path: str, argv: tuple[str, ...], **options: Any) -> None:
    """Run a command under a manifest, with its domains enforced, and report what it did.

    It runs as --user, or else as the caller of sudo. The report goes to standard error. The exit status is
    the command's; or 125 if it could not be confined, 126 if it could not be run, 127 if it was not found.

    \b
    Example:
      sudo fencekernel run samples/manifest.yaml -- python3 -c 'print("confined")'
    """
    if options["key"] and not options["record"]:
        raise click.UsageError("--key signs what --record stores; add --record DIR")
    with failures_as_125():
        plan = make_plan(read_manifest(path), argv, options)
        plan.logs = options["session"]
        running = ConfinedRun(plan, warn)
        file = open_result(options["report"]) if options["report"] else None
        plan.launch = LauncherGrants(sealed=(os.path.realpath(options["report"]),) if file else ())
        listeners: list[Listener] = []
        timeline = keeper = None
        if options["timeline"]:
            from fencekernel.report.timeline import Timeline

            timeline = drawn = Timeline(masked=True)
            listeners.append(lambda attributed, _: drawn.add(attributed))
        if options["record"]:
            from fencekernel.run.keeper import Keeper

            keeper = Keeper(options["record"], options["key"], warn)
            listeners.append(keeper.add)
        ending = running(later_judging(options), listeners)
        if keeper:
            keeper.finish(ending.report)
        if file:
            write_result(file, options["report"], _as_json(ending))
    if not options["quiet"]:
        # The terminal may have hung up.
        with suppress(OSError):
            _show(ending, timeline, everything=options["everything"])
    click.get_current_context().exit(ending.status)


def _as_json(ending: RunResult) -> str:
    from fencekernel.report.report_json import report_object

    about = {"exit_status": ending.status, "profile": ending.profile, "stopped": ending.stopped}
    return json.dumps(report_object(ending.report, masked=True) | {"run": about}, indent=2) + "\n"


def _show(ending: RunResult, timeline: "Timeline | None", *, everything: bool) -> None:
    from fencekernel.report.text import print_report
    from fencekernel.report.view import ReportView

    print(file=sys.stderr)
    print_report(ReportView(ending.report, masked=True), timeline, everything=everything, file=sys.stderr)
