"""What the commands that read recordings share: --key, and the first word on altered evidence."""

from pathlib import Path

import click

from fencekernel.cli.output import say
from fencekernel.evidence.alterations import alterations, what_was_checked
from fencekernel.text.display import first_and_count

key_option = click.option(
    "--key", metavar="FILE", help="Check the recordings' signatures with this public key."
)


def tell_alterations(recordings: list[list[Path]], key: str | None) -> list[str]:
    """Say on standard error what was altered and what was checked, and return the former."""
    found = first_and_count(alterations(recordings, key), 20)
    for problem in found:
        say(f"ALTERED EVIDENCE: {problem}")
    say(what_was_checked(key))
    return found
