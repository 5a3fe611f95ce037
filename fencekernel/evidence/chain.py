"""The files of a recorded session, and the hash chain through their lines. docs/evidence.md defines them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fencekernel.model.errors import InputError, unreadable

FORMAT_VERSION = 1
# Above a finding whose processes each have the longest argument list that Linux accepts.
LONGEST_LINE = 128 << 20
_HASH = b', "hash": "'
_PART = re.compile(r"\d{4,9}\.jsonl")
_TAIL = 1 << 16


class Head(NamedTuple):
    """The last record of a chain."""

    seq: int = -1
    hash: str = "0" * 64

    def begin(self, members: str) -> bytes:
        """Return the start of the record that follows."""
        return f'{{"seq": {self.seq + 1}, "prev": "{self.hash}", {members}'.encode()

    def finish(self, text: bytes) -> tuple[bytes, "Head"]:
        digest = hashlib.sha256(text).hexdigest()
        return b'%s%s%s"}\n' % (text, _HASH, digest.encode()), Head(self.seq + 1, digest)


class Line(NamedTuple):
    number: int
    text: bytes
    # Empty if the line does not agree with its own hash.
    record: dict[str, Any]

    @property
    def is_torn(self) -> bool:
        return not self.text.endswith(b"\n") and len(self.text) < LONGEST_LINE

    @property
    def head(self) -> Head:
        return Head(self.record["seq"], self.record["hash"])


def members_of(value: dict[str, Any]) -> str:
    return json.dumps(value)[1:-1]


def parse_object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def _record(text: bytes) -> dict[str, Any]:
    body, _, ending = text.rpartition(_HASH)
    record = parse_object(text) if ending == hashlib.sha256(body).hexdigest().encode() + b'"}\n' else {}
    return record if type(record.get("seq")) is int else {}


def read_lines(part: Path) -> Iterator[Line]:
    try:
        with open(os.open(part, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
                record = _record(text)
                if number == 1 and record.get("schema", FORMAT_VERSION) != FORMAT_VERSION:
                    message = f"this fencekernel reads recordings of schema {FORMAT_VERSION}"
                    raise InputError(message, source=part, line=1, hint="upgrade fencekernel")
                yield Line(number, text, record)
    except OSError as error:
        raise unreadable(part, error) from None


def last_record(part: Path) -> dict[str, Any] | None:
    with open(part, "rb") as file:
        size, span = os.fstat(file.fileno()).st_size, _TAIL
        while True:
            file.seek(max(size - span, 0))
            record = next(filter(None, map(_record, reversed(file.readlines()))), None)
            if record or span >= min(size, LONGEST_LINE):
                return record
            span *= 4


def part_path(folder: Path, number: int) -> Path:
    return folder / f"{number:04}.jsonl"


def marker_of(part: Path) -> Path:
    """It exists while the part is being written, and so stays after a crash."""
    return part.with_suffix(".open")


def signature_of(part: Path) -> Path:
    return part.with_suffix(".sig")


def parts_in(folder: Path) -> list[Path]:
    names = sorted(filter(_PART.fullmatch, os.listdir(folder)), key=lambda name: (len(name), name))
    return [folder / name for name in names]


def find_recordings(name: str) -> list[list[Path]]:
    """Return the parts of each session. `name` is a session's folder, a part in it, or the folder above."""
    path = Path(name)
    try:
        found: list[list[Path]]
        if path.is_file() and not _PART.fullmatch(path.name):
            found = []
        elif parts := parts_in(path.parent if path.is_file() else path):
            found = [parts]
        else:
            found = [parts for each in sorted(path.iterdir()) if each.is_dir() and (parts := parts_in(each))]
    except OSError as error:
        raise unreadable(error.filename or name, error) from None
    if not found:
        hint = "name the folder that `tail --record` was given, or one of the sessions in it"
        raise InputError("holds no recorded session", source=name, hint=hint)
    return found
