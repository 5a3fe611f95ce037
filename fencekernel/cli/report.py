"""`fencekernel report`: shows recorded sessions."""

import click

from fencekernel.cli.output import exit_with, warn
from fencekernel.cli.recordings import key_option, tell_alterations
from fencekernel.cli.reporting import Reporter, report_options
from fencekernel.cli.selection import time_option
from fencekernel.evidence.reader import recordings_changed_since, replay_all, was_active_since
from fencekernel.model.finding import Severity


@click.command()
@click.argument("name", metavar="[RECORDING]", required=False)
@time_option("--since", "Only the sessions that were active since this time or age, or since yesterday.")
@key_option
@report_options
def report(
    name: str | None, since: float | None, key: str | None, reporter: Reporter, fail_on: Severity | None
) -> None:
    """Show a session that `tail --record` stored, or a folder of them; by default, the service's.

    It checks the hash chain, and with --key the signatures. Exit 1 if a recording was altered.

    \b
    Example:
      fencekernel report samples/recorded --timeline
    """
    if name is None:
        from fencekernel.investigate.store import service_folder

        name = service_folder()
    changed = recordings_changed_since(name, since, warn)
    # An edit can move a session out of the time asked about, so check before choosing.
    altered = tell_alterations(changed, key)
    recordings = [parts for parts in changed if since is None or was_active_since(parts, since)]
    stored = replay_all(recordings, *([reporter] if reporter.needs_events else []))
    if not stored.sessions:
        warn("no stored session was active in that time")
    reporter.print(stored, altered=altered)
    exit_with(bool(altered) or stored.reaches(fail_on))
