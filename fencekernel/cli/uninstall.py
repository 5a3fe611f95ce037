"""`fencekernel uninstall`: removes an installed profile."""

import click

from fencekernel.cli.output import say
from fencekernel.policy.apparmor import check_name
from fencekernel.sandbox import install


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if that unconfines running processes.")
def uninstall(name: str, force: bool) -> None:
    """Remove a profile and its audit rules, as put there by compile-apparmor --install.

    \b
    Example:
      sudo fencekernel uninstall release-notes
    """
    install.uninstall(check_name(name, option=""), force=force)
    say(f"removed {name}")
