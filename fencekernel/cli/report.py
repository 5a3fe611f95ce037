"""`fencekernel report`: shows recorded sessions."""

import click

from fencekernel.cli.output import exit_with
from fencekernel.cli.reporting import Reporter, report_options
from fencekernel.evidence.reader import read_report
from fencekernel.model.finding import Severity


@click.command()
@click.argument("name", metavar="RECORDING")
@report_options
def report(name: str, reporter: Reporter, fail_on: Severity | None) -> None:
    """Show a session that `tail --record` stored, or a folder of them.

    It checks the hash chain, but not the signatures: `evidence verify` does that.

    \b
    Example:
      fencekernel report samples/recorded --timeline
    """
    stored = read_report(name, reporter) if reporter.needs_events else read_report(name)
    reporter.print(stored)
    exit_with(stored.reaches(fail_on))
