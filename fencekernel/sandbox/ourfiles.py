"""Writes files whole or not at all, and never over one that fencekernel did not make."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import InputError, unwritable
from fencekernel.policy.model import MARKER


def read_ours(path: Path) -> str | None:
    """Return what we wrote at `path`, or None if nothing is there."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    text = path.read_text("utf-8", "surrogateescape") if stat.S_ISREG(status.st_mode) else None
    if text is None or (text and not text.startswith(MARKER)):
        raise InputError(
            "fencekernel did not make this, and will not replace it",
            source=path,
            hint="move it, or use another name",
        )
    return text


def write_whole(path: Path, text: str, mode: int = 0o644) -> None:
    # A leading dot keeps AppArmor's and auditd's loaders away from a half-written file.
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        temporary.replace(path)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
