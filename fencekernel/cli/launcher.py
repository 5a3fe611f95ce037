"""`fencekernel launcher`: the service behind `run` without sudo."""

import click

from fencekernel.cli.run import run_as_root
from fencekernel.launcher.server import serve


@click.command(hidden=True)
def launcher() -> None:
    """Start runs for the members of fencekernel-users. systemd starts this, through its socket."""
    from fencekernel.cli import reporting  # noqa: F401
    from fencekernel.run import runner  # noqa: F401

    serve(run_as_root)
