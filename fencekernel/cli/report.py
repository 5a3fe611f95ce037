"""`fencekernel report`: shows recorded sessions."""

import click

from fencekernel.cli.output import exit_with, warn
from fencekernel.cli.reporting import Reporter, report_options
from fencekernel.cli.selection import time_option
from fencekernel.evidence.reader import read_report
from fencekernel.model.finding import Severity


@click.command()
@click.argument("name", metavar="[RECORDING]", required=False)
@time_option("--since", "Only the sessions that were active since this time or age, or since yesterday.")
@report_options
def report(name: str | None, since: float | None, reporter: Reporter, fail_on: Severity | None) -> None:
    """Show a session that `tail --record` stored, or a folder of them; by default, the service's.

    It checks the hash chain, but not the signatures: `evidence verify` does that.

    \b
    Example:
      fencekernel report samples/recorded --timeline
    """
    if name is None:
        from fencekernel.investigate.store import service_folder

        name = service_folder()
    stored = read_report(name, *([reporter] if reporter.needs_events else []), since=since, warn=warn)
    if not stored.sessions:
        warn("no stored session was active in that time")
    reporter.print(stored)
    exit_with(stored.reaches(fail_on))
