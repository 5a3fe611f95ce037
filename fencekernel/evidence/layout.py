"""Finds and reads the files of a recorded session. docs/evidence.md defines them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fencekernel.evidence.chain import FORMAT_VERSION, MAX_LINE_BYTES, Head, is_part_name, record_in
from fencekernel.model.errors import InputError, Warn, check_schema, unreadable
from fencekernel.system.files import open_stored
from fencekernel.text.display import plural


class Line(NamedTuple):
    """One line of a recording's part."""

    number: int
    text: bytes
    # Empty if the line does not match its own hash.
    record: dict[str, Any]

    @property
    def is_torn(self) -> bool:
        return not self.text.endswith(b"\n") and len(self.text) < MAX_LINE_BYTES

    @property
    def head(self) -> Head:
        return Head(self.record["seq"], self.record["hash"])


def read_lines(part: Path) -> Iterator[Line]:
    try:
        with open(part, "rb", opener=open_stored) as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                record = record_in(text)
                if number == 1:
                    check_schema(record.get("schema", FORMAT_VERSION), FORMAT_VERSION, "recordings", part, 1)
                yield Line(number, text, record)
    except OSError as error:
        raise unreadable(part, error) from None


def marker_of(part: Path) -> Path:
    """Return the marker file, which exists while the part is being written and so remains after a crash."""
    return part.with_suffix(".open")


def signature_of(part: Path) -> Path:
    return part.with_suffix(".sig")


def parts_in(folder: Path) -> list[Path]:
    names = sorted(filter(is_part_name, os.listdir(folder)), key=lambda name: (len(name), name))
    return [folder / name for name in names]


def recordings_in(folder: Path, warn: Warn) -> list[list[Path]]:
    """Return the parts of each session in a folder of recordings. Other users' are counted in a warning."""
    found, closed = [], 0
    with os.scandir(folder) as entries:
        for name in sorted(entry.name for entry in entries if entry.is_dir()):
            try:
                found.append(parts_in(folder / name))
            except PermissionError:
                if folder.stat().st_uid == os.geteuid():
                    raise
                closed += 1
            except FileNotFoundError:
                continue
    if closed:
        warn(f"{plural(closed, 'session')} of other users can be read only with sudo")
    return list(filter(None, found))


def find_recordings(name: str, warn: Warn = lambda _: None) -> list[list[Path]]:
    """Return the parts of each session. `name` is a session's folder, a part in it, or the folder above."""
    path = Path(name)
    try:
        if path.is_file() and not is_part_name(path.name):
            found = []
        elif parts := parts_in(path.parent if path.is_file() else path):
            found = [parts]
        else:
            found = recordings_in(path, warn)
    except OSError as error:
        raise unreadable(error.filename or name, error) from None
    if not found:
        hint = "name the folder that `tail --record` was given, or one of the sessions in it"
        raise InputError("holds no recorded session", source=name, hint=hint)
    return found


def holds_recordings(name: str) -> bool:
    """Return whether `name` is a folder of recordings, or one of them, as opposed to audit logs."""
    try:
        with os.scandir(name) as entries:
            names = {entry.name: entry.is_dir() for entry in entries}
    except OSError:
        return False
    files = [
        file for file, is_folder in names.items() if not is_folder and not file.startswith(".index.sqlite")
    ]
    if not files or any(map(is_part_name, files)):
        return True
    with suppress(OSError):
        return any(parts_in(Path(name, folder)) for folder, is_folder in names.items() if is_folder)
    return False


def is_being_written(part: Path) -> bool:
    try:
        with open(marker_of(part), "rb", opener=open_stored) as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
