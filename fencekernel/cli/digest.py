"""`fencekernel digest`: sums up the stored sessions on one screen."""

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import exit_with, print_json, warn
from fencekernel.cli.selection import time_option
from fencekernel.investigate.digest import Digest
from fencekernel.investigate.store import EMPTY_HINT, Store, become_owner, service_folder
from fencekernel.model.errors import CannotSeeError
from fencekernel.model.finding import Severity, rank
from fencekernel.report.digest import print_digest
from fencekernel.text.masking import masked_json


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@time_option("--since", "From this time (default UTC) or age. Default: yesterday.", "yesterday")
@click.option("--all", "everything", is_flag=True, help="List everything, however long that is.")
@format_option()
@click.option(
    "--fail-on", type=click.Choice(["medium", "high", "critical"]), help="Exit 1 at such a finding."
)
def digest(folder: str | None, since: float, everything: bool, form: str, fail_on: Severity | None) -> None:
    """Show who ran which agent, what needs attention, what was refused, and new hosts, grants and gaps.

    DIR is a folder of recordings; by default, the service's. Without sudo it shows your own sessions.

    \b
    Example:
      fencekernel digest samples/recorded --since 2026-12-01
    """
    folder = folder or service_folder()
    become_owner(folder)
    store = Store(folder)
    summary = store.ask(lambda index: Digest(store, index, since).to_dict())
    for warning in store.warnings:
        warn(warning)
    if not summary["stored_sessions"]:
        raise CannotSeeError("holds no recorded session", source=folder, hint=EMPTY_HINT)
    if form == "json":
        print_json(masked_json(summary))
    else:
        print_digest(summary, everything=everything)
    has_reached = fail_on and any(rank(found["severity"]) >= rank(fail_on) for found in summary["findings"])
    exit_with(bool(has_reached or summary["altered"]))
