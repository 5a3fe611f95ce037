"""The hash chain through a recording's lines. The hook writes it too, so this imports little."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

FORMAT_VERSION = 1
# Above a finding whose processes each have the longest argument list that Linux accepts.
MAX_LINE_BYTES = 128 << 20
_HASH = b', "hash": "'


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


def members_of(value: dict[str, Any]) -> str:
    return json.dumps(value)[1:-1]


def parse_object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def record_in(text: bytes) -> dict[str, Any]:
    """Return the record on a line, or an empty one if the line does not match its own hash."""
    body, _, ending = text.rpartition(_HASH)
    record = parse_object(text) if ending == hashlib.sha256(body).hexdigest().encode() + b'"}\n' else {}
    return record if type(record.get("seq")) is int else {}


def first_break(lines: Iterable[bytes]) -> int | None:
    """Return the number of the first line that does not follow the one before. It parses no JSON."""
    head = Head()
    for number, line in enumerate(lines, 1):
        start = head.begin("")
        expected, head = head.finish(line.rpartition(_HASH)[0])
        if line != expected or not line.startswith(start):
            return number
    return None


def folder_name(session: str) -> str:
    """Return a safe folder name for a session's id, which comes from its log and so may be anything."""
    name = re.sub(r"^[.-]|[^A-Za-z0-9._-]", "_", session)[:80]
    digest = hashlib.sha256(session.encode(errors="backslashreplace")).hexdigest()[:12]
    return name if name == session and name else f"{name}-{digest}"


def is_part_name(name: str) -> bool:
    number = name.removesuffix(".jsonl")
    return number != name and number.isascii() and number.isdigit() and 4 <= len(number) <= 9
