"""Checks recordings before a command relies on them, and says what was checked."""

from pathlib import Path

from fencekernel.evidence.keys import read_public_key
from fencekernel.evidence.verify import verify


def alterations(recordings: list[list[Path]], key: str | None) -> list[str]:
    """Describe each part that was altered, and with a `key` each that it did not sign."""
    public = read_public_key(key) if key else None
    return [
        f"{result.part}{f':{result.line}' if result.line else ''}: {result.status}: {result.message}"
        for parts in recordings
        for result in verify(parts, public, None)
        if result.is_altered or (public and result.status == "unsigned")
    ]


def what_was_checked(key: str | None) -> str:
    if key:
        return f"the hash chains were checked, and their signatures with {key}"
    return "the hash chains were checked, but not their signatures; for that, pass --key"
