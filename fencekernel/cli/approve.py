"""`fencekernel approve`: answers the requests of runs as they come."""

import os

import click

from fencekernel.grants.approver import Approver
from fencekernel.sandbox.caller import refuse_confined


@click.command()
def approve() -> None:
    """Show what your runs are refused, and allow it or not. Use it in a terminal of its own.

    While it runs, a request for a host waits up to a minute for your answer. A file is refused at once, and
    the agent tries again after your grant. Without it, the answer is no.

    \b
    Example:
      fencekernel approve
    """
    refuse_confined(os.getpid())
    Approver().run()
