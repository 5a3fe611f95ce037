"""`fencekernel dashboard`: shows the stored sessions in a browser."""

import os

import click

from fencekernel.cli.evidence import SERVICE_KEY
from fencekernel.cli.output import say
from fencekernel.evidence.keys import read_public_key
from fencekernel.investigate.dashboard.server import DEFAULT_PORT, serve
from fencekernel.investigate.store import service_folder


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@click.option("--port", type=click.IntRange(0, 65535), help=f"Default: {DEFAULT_PORT}, or any that is free.")
@click.option("--key", metavar="FILE", help="The public key, if not that of this host's service.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def dashboard(folder: str | None, port: int | None, key: str | None, no_browser: bool) -> None:
    """Browse and search the stored sessions, on a read-only page that only this host can reach.

    DIR is a folder of recordings; by default, the service's. Without sudo it shows your own sessions. With
    sudo it shows everybody's, and the web server runs as nobody.

    \b
    Example:
      fencekernel dashboard samples/recorded --key samples/recorded.pub
    """
    key = key or (f"{SERVICE_KEY}.pub" if os.access(f"{SERVICE_KEY}.pub", os.R_OK) else None)

    def announce(address: str) -> None:
        say("Open this address. Its token is a password, so keep it from agents. Ctrl-C stops the server.")
        print(address, flush=True)

    public = read_public_key(key) if key else None
    serve(folder or service_folder(), public, port, announce, opens_browser=not no_browser)
