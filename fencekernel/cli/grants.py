"""`fencekernel grants`: lists the grants of runs and installed profiles."""

import time

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import print_json, print_table
from fencekernel.grants import store
from fencekernel.model.grant import Grant
from fencekernel.sandbox.installed_grants import expire_all
from fencekernel.text.amounts import describe_seconds
from fencekernel.text.masking import masked_json


def _left(grant: Grant) -> str:
    if not grant.is_active:
        return grant.status
    if grant.once:
        return "one use"
    return describe_seconds(grant.expires - time.time()) if grant.expires else "this run"


@click.command()
@click.option("--all", "everything", is_flag=True, help="Also list those that have expired or were revoked.")
@click.option(
    "--expire", is_flag=True, hidden=True, help="For the timer: end installed profiles' expired grants."
)
@format_option()
def grants(everything: bool, expire: bool, form: str) -> None:
    """List the grants of your runs in progress, and of installed profiles.

    \b
    Example:
      fencekernel grants --all
    """
    if expire:
        expire_all()
        return
    found = list(store.all_grants(with_ended=everything))
    if form == "json":
        print_json({"grants": [masked_json(store.grant_object(*pair)) for pair in found]})
        return
    rows = [
        (
            grant.id,
            state.run.id if state.run else state.label,
            _left(grant),
            grant.action,
            grant.target,
            grant.by,
            grant.reason,
        )
        for state, grant in found
    ]
    print_table(("ID", "FOR", "LEFT", "ACTION", "TARGET", "BY", "REASON"), rows, "there are no grants")
