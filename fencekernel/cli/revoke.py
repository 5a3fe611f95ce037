"""`fencekernel revoke`: ends a grant before its time."""

import click

from fencekernel.cli.output import say
from fencekernel.grants import store


@click.command()
@click.argument("identifier", metavar="ID")
def revoke(identifier: str) -> None:
    """End a grant now. Its connections are cut, but a file that is open stays so.

    \b
    Example:
      fencekernel revoke 3f9a1c2e
    """
    grant = store.revoke(identifier)[1]
    what = f"{grant.action} {grant.target}"
    say(f"revoked {what}" if grant.is_active else f"{what} had ended already: {grant.status}")
