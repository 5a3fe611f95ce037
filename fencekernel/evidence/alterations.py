"""Checks recordings before a command relies on them, and says what was checked."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fencekernel.evidence.keys import read_public_key
from fencekernel.evidence.layout import find_recordings, read_lines
from fencekernel.evidence.verify import verify
from fencekernel.model.errors import InputError


def alterations(recordings: list[list[Path]], key: str | None) -> list[str]:
    """Describe each part that was altered, and with a `key` each that it did not sign."""
    public = read_public_key(key) if key else None
    return [
        f"{result.part}{f':{result.line}' if result.line else ''}: {result.status}: {result.message}"
        for parts in recordings
        for result in verify(parts, public, None)
        if result.is_altered or (public and result.status == "unsigned")
    ]


def recordings_among(names: Iterable[str]) -> list[list[Path]]:
    """Return the recordings among paths that may as well be agents' logs, or ids."""
    found = []
    for name in names:
        with suppress(InputError, OSError):
            found += [parts for parts in find_recordings(name) if any(map(_has_our_records, parts))]
    return found


def _has_our_records(part: Path) -> bool:
    return any(line.record and "seq" in line.record for line in islice(read_lines(part), 4))


def what_was_checked(key: str | None) -> str:
    if key:
        return f"the hash chains were checked, and their signatures with {key}"
    return "the hash chains were checked, but not their signatures; `evidence verify --key` checks both"
