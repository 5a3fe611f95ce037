"""What the commands that read recordings share: --key, and the first word on altered evidence."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from fencekernel.cli.group import ALTERED_KEY
from fencekernel.cli.output import say
from fencekernel.evidence.chain import is_part_name
from fencekernel.text.display import first_and_count

key_option = click.option(
    "--key", metavar="FILE", help="Check the recordings' signatures with this public key."
)


def tell_alterations(recordings: list[list[Path]], key: str | None) -> list[str]:
    """Say on standard error what was altered and what was checked, and return the former."""
    from fencekernel.evidence.alterations import alterations, what_was_checked

    found = first_and_count(alterations(recordings, key), 20)
    for problem in found:
        say(f"ALTERED EVIDENCE: {problem}")
        click.get_current_context().meta[ALTERED_KEY] = True
    say(what_was_checked(key))
    return found


def tell_altered_logs(names: Iterable[str], key: str | None = None) -> list[str]:
    """Tell the alterations of those agents' logs that are recordings, and return them."""
    possible = [name for name in names if os.path.isdir(name) or is_part_name(os.path.basename(name))]
    if not possible:
        return []
    from fencekernel.evidence.alterations import recordings_among

    recordings = recordings_among(possible)
    return tell_alterations(recordings, key) if recordings else []
