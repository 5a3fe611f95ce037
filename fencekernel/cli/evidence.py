"""`fencekernel evidence`: makes keys, and signs and verifies recordings."""

import os

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import exit_with, print_json, say, warn
from fencekernel.evidence import keys
from fencekernel.evidence import verify as verifying
from fencekernel.evidence.layout import find_recordings
from fencekernel.text.display import plural, printable

# Where the Debian package keeps the service's key.
SERVICE_KEY = "/etc/fencekernel/evidence.key"


@click.group()
def evidence() -> None:
    """Make keys for recorded sessions, sign them, and check them.

    \b
    Example:
      fencekernel evidence verify samples/recorded --key samples/recorded.pub
    """


@evidence.command()
@click.argument("path", metavar="FILE")
def keygen(path: str) -> None:
    """Write a new Ed25519 key to FILE, and its public half to FILE.pub.

    Keep FILE where the agent's user cannot read it, and a copy of FILE.pub on another machine.

    \b
    Example:
      sudo fencekernel evidence keygen /root/evidence.key
    """
    public = keys.generate(path)
    print(printable(f"wrote {path} and {path}.pub; the key's fingerprint is {public.fingerprint}"))


@evidence.command()
@click.argument("name", metavar="RECORDING")
@click.option("--key", metavar="FILE", required=True, help="The private key.")
def sign(name: str, key: str) -> None:
    """Sign finished recordings as they are now. This does not prove that they were unaltered before.

    \b
    Example:
      sudo fencekernel evidence sign /root/recorded --key /root/evidence.key
    """
    signing, recordings = keys.read_signing_key(key), find_recordings(name)
    for parts in recordings:
        verifying.sign(parts, signing)
    say(f"signed {plural(len(recordings), 'session')} with the key {signing.public.fingerprint}")


@evidence.command()
@click.argument("name", metavar="RECORDING")
@click.option("--key", metavar="FILE", help="The public key, if not that of this host's service.")
@click.option("--journal", metavar="FILE", help="Also check the seals in this `journalctl -o json` output.")
@format_option()
def verify(name: str, key: str | None, journal: str | None, form: str) -> None:
    """Check a recorded session, or a folder of them.

    Exit 0 if all is intact; 1 if something is edited, reordered, cut or unsigned; 3 if a recorder crashed
    or is still running, and what it wrote is intact.

    \b
    Example:
      fencekernel evidence verify samples/recorded --key samples/recorded.pub
    """
    if key is None and not os.path.exists(f"{SERVICE_KEY}.pub"):
        raise click.UsageError("pass --key with the public key: a chain alone proves nothing")
    public = keys.read_public_key(key or f"{SERVICE_KEY}.pub")
    heads = verifying.read_journal(journal) if journal else None
    results = verifying.verify_all(find_recordings(name, warn), public, heads)
    worst = max((result.status for result in results), key=verifying.STATUSES.index)
    for session in verifying.absent_sessions(name, results, heads or {}):
        warn(f"session {session} is in the journal but not here; it may have been deleted for its age")
    if form == "json":
        parts = [
            {"file": str(result.part), "session": result.header.get("session"), "status": result.status}
            | {"message": result.message, "line": result.line}
            for result in results
        ]
        print_json({"schema": 1, "status": worst, "key": public.fingerprint, "parts": parts})
    else:
        for result in results:
            line = f":{result.line}" if result.line else ""
            print(printable(f"{result.part}{line}: {result.status}: {result.message}"))
    exit_with({"intact": 0, "recording": 3, "crashed": 3}.get(worst, 1))
