"""Reads what is new in one agent's log: appended lines, a rewritten document, or a database's rows."""

import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from fencekernel.agents.logs.formats import SessionLog
from fencekernel.agents.logs.records import MAX_RECORD_BYTES, SQLITE_MAGIC, parse_line, read_records
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.system.compression import CHUNK, chunks, has_bare_cr, is_plain
from fencekernel.system.files import open_as_owner, open_named, owner_of

MAX_LOG_BYTES = 2 << 30
_BYTES_PER_READ = 2 << 20
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# A database is queried at most this often, and a row may be committed this long after the time that it holds.
_QUERY_INTERVAL, _COMMIT_SECONDS = 0.4, 30.0
# One user's databases may take this long at a time, and this share of all the time.
_MAX_QUERY_SECONDS, _MAX_QUERY_SHARE = 10.0, 0.25


class DatabaseQueries:
    """Reads agents' databases, and limits the time that each user's may take."""

    def __init__(self, since: float) -> None:
        """A database's first query returns the rows that changed after `since`."""
        self._since = since
        # By uid, when that user's databases may next be read.
        self._next_query: dict[int, float] = {}

    def read(self, log: "GrowingLog", content: SessionLog, owner: int, now: float, *, final: bool) -> bool:
        """Return False, with nothing read, if the owner's databases have had their time for now."""
        if not final and now < self._next_query.get(owner, 0):
            return False
        from fencekernel.agents.logs.database import read_database

        since = self._since if log.rows_since is None else log.rows_since
        began, next_since = time.monotonic(), time.time() - _COMMIT_SECONDS
        try:
            content.feed(read_database(log.path, owner, since, _MAX_QUERY_SECONDS))
            log.rows_since = next_since
        finally:
            pause = (time.monotonic() - began) / _MAX_QUERY_SHARE
            self._next_query[owner] = now + max(pause, _QUERY_INTERVAL)
        return True


@dataclass(eq=False)
class GrowingLog:
    """One log, and how far it has been read. `named` means that the operator gave it."""

    path: str
    named: bool
    file: IO[bytes] | None = None
    content: SessionLog | None = None
    offset: int = 0
    line: int = 0
    rest: bytearray = field(default_factory=bytearray)
    # For a database, the time from which its rows are yet to be read.
    rows_since: float | None = None

    @property
    def is_database(self) -> bool:
        return self.rows_since is not None or self.path.endswith(".db")

    def is_replaced(self, status: os.stat_result | None) -> bool:
        """Return whether the open file was removed, replaced or cut short. `status` is that of its path."""
        if self.file is None:
            return False
        inode = os.fstat(self.file.fileno()).st_ino
        return status is None or status.st_ino != inode or status.st_size < self.offset

    def read(self, queries: DatabaseQueries, now: float, *, to_end: bool, final: bool) -> bool:
        """Add what is new to `content`, or return False if a database must wait for its turn.

        If `final`, nothing waits, and a last line need not have ended.
        """
        if self.file is None or self.content is None:
            self.file = self._open()
            self.content = (self.content if self.rows_since is not None else None) or SessionLog(self.path)
        descriptor = self.file.fileno()
        head = b"" if self.offset else os.pread(descriptor, CHUNK, 0).removeprefix(_BYTE_ORDER_MARK)
        if head.startswith(SQLITE_MAGIC):
            with self.file:
                self.file, owner = None, os.fstat(descriptor).st_uid
            return queries.read(self, self.content, owner, now, final=final)
        if os.fstat(descriptor).st_size > MAX_LOG_BYTES:
            raise InputError(f"is larger than {MAX_LOG_BYTES >> 30} GB")
        if not is_plain(head) or has_bare_cr(head) or re.match(rb"[{[]\r?\n", head):
            # A single document, which is rewritten on each change. It may be half written, so drop the gaps.
            with self.file as file:
                self.file = None
                items = read_records(chunks(file, self.path), self.path)
                self.content.feed(item for item in items if not isinstance(item, Gap))
            return True
        while data := os.pread(descriptor, _BYTES_PER_READ, self.offset):
            self.content.feed(self._whole_lines(data if self.offset else data.removeprefix(_BYTE_ORDER_MARK)))
            self.offset += len(data)
            if not to_end:
                break
        if final:
            self.content.feed(self._whole_lines(b"\n"))
        return True

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file, self.content, self.offset, self.line, self.rest = None, None, 0, 0, bytearray()

    def _open(self) -> IO[bytes]:
        flags = os.O_RDONLY | os.O_NONBLOCK
        file = os.fdopen(open_named(self.path, flags), "rb") if self.named else open_as_owner(self.path)
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and (self.named or belongs_to_folder_owner(self.path, status)):
            return file
        file.close()
        raise InputError("is not a regular file of the user whose folder it is in")

    def _whole_lines(self, data: bytes) -> Iterator[tuple[int, JsonObject] | Gap]:
        *endings, rest = data.split(b"\n")
        for ending in endings:
            line, self.rest, self.line = bytes(self.rest + ending), bytearray(), self.line + 1
            yield from parse_line(line, self.path, self.line)
        # Past the limit a line is cut, and is then reported as broken.
        self.rest += rest[: MAX_RECORD_BYTES - len(self.rest)]


def belongs_to_folder_owner(path: str, status: os.stat_result) -> bool:
    """Return whether a file belongs to the user whose folder it is in. A link could lead to anyone's."""
    return owner_of(path) in (None, os.geteuid(), status.st_uid)
