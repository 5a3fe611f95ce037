"""`fencekernel run`: runs a command confined, and reports on it."""

import sys
from contextlib import suppress

import click

from fencekernel.cli.options import collect, detection_options, manifest_options, variable_options
from fencekernel.cli.output import exit_with, warn
from fencekernel.cli.reporting import Reporter
from fencekernel.run.plan import CommandSettings
from fencekernel.run.runner import RunResult, RunSettings, run_confined
from fencekernel.text.amounts import parse_size


def _memory(text: str) -> int:
    # A bare number is in MB, as it is for `detonate`.
    return parse_size(f"{text}M" if text.isdecimal() else text)


@click.command()
@click.argument("manifest", metavar="MANIFEST")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@manifest_options
@variable_options
@click.option("--report", metavar="FILE", help="Also write the report here, as JSON.")
@click.option("--record", metavar="DIR", help="Store the session's events here, for report, diff and learn.")
@click.option("--key", metavar="FILE", help="Sign what is recorded with this private key.")
@click.option("--session", metavar="PATH", multiple=True, help="The log or log folder of an unknown agent.")
@click.option(
    "--publish", metavar="PORT", multiple=True, help="Let this host reach a server on that port inside."
)
@click.option("--memory", metavar="SIZE", type=_memory, help="Limit its memory, as in 4G, or 512 for MB.")
@click.option(
    "--processes", metavar="N", type=click.IntRange(1, 1 << 22), help="Limit processes and threads."
)
@detection_options
@click.option("--timeline", is_flag=True, help="Also show each call with what it caused.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and denial in full.")
@click.option("-q", "--quiet", is_flag=True, help="Print no report.")
@collect("command", CommandSettings)
@collect("settings", RunSettings)
def run(settings: RunSettings, timeline: bool, everything: bool, quiet: bool) -> None:
    """Run a command under a manifest, with its domains enforced, and report what it did.

    It runs as --user, or else as the caller of sudo. The report goes to standard error. The exit status is
    the command's; or 125 if it could not be confined, 126 if it could not be run, 127 if it was not found.

    \b
    Example:
      sudo fencekernel run samples/manifest.yaml -- python3 -c 'print("confined")'
    """
    reporter = Reporter(timeline=timeline, everything=everything)

    def show(result: RunResult) -> None:
        if not quiet:
            # The terminal may have hung up.
            with suppress(OSError):
                print(file=sys.stderr)
                reporter.print(result.report, file=sys.stderr)

    exit_with(run_confined(settings, [reporter], warn, show))
