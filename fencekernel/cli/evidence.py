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
    """Sign finished recordings as they are now. That says nothing of what was done to them before.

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
@click.option(
    "--journal", metavar="FILE", help="Also hold it to the seals in this `journalctl -o json` output."
)
@format_option()
def verify(name: str, key: str | None, journal: str | None, form: str) -> None:
    """Check a recorded session, or a folder of them.

    Exit 0 if all is intact; 1 if something is edited, reordered, cut or unsigned; 3 if a recorder crashed
    or is still at work, and what it wrote is intact.

    \b
    Example:
      fencekernel evidence verify samples/recorded --key samples/recorded.pub
    """
    if key is None and not os.path.exists(f"{SERVICE_KEY}.pub"):
        raise click.UsageError("pass --key with the public key: a chain alone proves nothing")
    public = keys.read_public_key(key or f"{SERVICE_KEY}.pub")
    heads = verifying.read_journal(journal) if journal else None
    verdicts = verifying.verify_all(find_recordings(name), public, heads)
    worst = max((each.status for each in verdicts), key=verifying.STATUSES.index)
    for session in verifying.absent_sessions(name, verdicts, heads or {}):
        warn(f"the journal knows of session {session}, which is not here; it may have been too old to keep")
    if form == "json":
        parts = [
            {"file": str(each.part), "session": each.header.get("session"), "status": each.status}
            | {"message": each.message, "line": each.line}
            for each in verdicts
        ]
        print_json({"schema": 1, "status": worst, "key": public.fingerprint, "parts": parts})
    for each in verdicts if form == "text" else ():
        print(printable(f"{each.part}{f':{each.line}' if each.line else ''}: {each.status}: {each.message}"))
    exit_with({"intact": 0, "recording": 3, "crashed": 3}.get(worst, 1))
