"""Brings the index up to date with the recordings, by reading only what they have gained."""

import hashlib
import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from fencekernel.evidence.chain import FORMAT_VERSION, MAX_LINE_BYTES, Head, first_break, record_in
from fencekernel.evidence.index.rows import PartRows
from fencekernel.evidence.owners import owner_of_part
from fencekernel.model.errors import check_schema
from fencekernel.model.json_values import integer, mapping, text
from fencekernel.system.files import open_stored

# Others wait while a transaction is open, so none reads more than this.
_STEP_BYTES = 8 << 20
_TEXT_COLUMNS = ("program", "path", "target", "address", "host")


def session_key(host: str, uid: int | None, name: str) -> str:
    return hashlib.sha256(ascii((host, uid, name)).encode()).hexdigest()[:16]


def _identity(status: os.stat_result) -> tuple[str, int, int]:
    """An edit can restore a file's mtime, but not its ctime."""
    return str(status.st_ino), status.st_ctime_ns, status.st_size


class IndexUpdate:
    """One update. With a `budget` of bytes it may stop early, and then `is_cut_short` is true."""

    def __init__(self, database: sqlite3.Connection, budget: float = math.inf) -> None:
        self._database, self._budget = database, budget
        self.unreadable: list[Path] = []

    @property
    def is_cut_short(self) -> bool:
        return self._budget <= 0

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield

    def everything(self, recordings: Sequence[list[Path]]) -> None:
        known: dict[bytes, dict[str, tuple[object, ...]]] = {}
        for row in self._database.execute("SELECT folder, name, inode, changed, size FROM parts").fetchall():
            known.setdefault(row[0], {})[row[1]] = tuple(row[2:])
        for parts in recordings:
            stored = known.pop(os.fsencode(parts[0].parent.name), None)
            with suppress(OSError):
                if stored == {part.name: _identity(part.stat()) for part in parts}:
                    continue
            self.folder(parts[0].parent.name, parts)
        for name in known:
            self.folder(os.fsdecode(name), [])
        if recordings:
            self._check_resumed(recordings[0][0].parents[1])

    def _check_resumed(self, store: Path) -> None:
        """Check each finished part that was read in stages: its start may have been edited in between."""
        for row in self._database.execute("SELECT * FROM parts WHERE was_resumed AND has_ended").fetchall():
            path = store / os.fsdecode(row["folder"]) / row["name"]
            with suppress(OSError), open(path, "rb", opener=open_stored) as file:
                values = first_break(iter(partial(file.readline, MAX_LINE_BYTES), b"")), row["id"]
                changes = "was_resumed = 0, broken_at = coalesce(broken_at, ?)"
                self._database.execute(f"UPDATE parts SET {changes} WHERE id = ?", values)

    def folder(self, name: str, parts: list[Path]) -> None:
        """Take in one recording. With no parts, it has been removed."""
        folder = os.fsencode(name)
        with self._transaction():
            rows = self._database.execute("SELECT * FROM parts WHERE folder = ?", (folder,)).fetchall()
            files = {part.name: part for part in parts}
            if not all(row["name"] in files and _has_only_grown(files[row["name"]], row) for row in rows):
                self._remove([row["id"] for row in rows])
        for part in parts:
            try:
                with open(part, "rb", opener=open_stored) as file:
                    while not self.is_cut_short and self._step(folder, part, file):
                        pass
            except OSError:
                self.unreadable.append(part)

    def _row(self, folder: bytes, part: Path, file: IO[bytes]) -> sqlite3.Row:
        run, key = self._database.execute, (folder, part.name)
        row: sqlite3.Row | None = run("SELECT * FROM parts WHERE folder = ? AND name = ?", key).fetchone()
        if row:
            return row
        file.seek(0)
        header, owner = record_in(file.readline(MAX_LINE_BYTES)), owner_of_part(part)
        check_schema(header.get("schema", FORMAT_VERSION), FORMAT_VERSION, "recordings", part, 1)
        host, uid = (text(owner.host) or "", owner.uid) if owner else (text(header.get("host")) or "", None)
        name = text(header.get("session")) or text(part.parent.name) or ""
        session = session_key(host, uid, name)
        run(
            "INSERT OR IGNORE INTO sessions (key, host, uid, id) VALUES (?, ?, ?, ?)",
            (session, host, uid, name),
        )
        is_linked = True
        if previous := mapping(header.get("previous")):
            before = folder, f"{integer(previous.get('part')) or 0:04}.jsonl"
            last = run("SELECT seq FROM parts WHERE folder = ? AND name = ?", before).fetchone()
            is_linked = bool(last) and last[0] >= (integer(previous.get("seq")) or 0)
        values = (*key, session, *Head(), None if is_linked else 1)
        run(
            "INSERT INTO parts (folder, name, session, seq, hash, broken_at) VALUES (?, ?, ?, ?, ?, ?)",
            values,
        )
        return self._row(folder, part, file)

    def _step(self, folder: bytes, part: Path, file: IO[bytes]) -> bool:
        """Take in the next stretch of a part, and return whether there is more."""
        identity = _identity(os.fstat(file.fileno()))
        with self._transaction():
            row = self._row(folder, part, file)
            rows, head = PartRows(self._database, row["id"], row["session"]), Head(row["seq"], row["hash"])
            position, lines, broken_at, has_ended = (
                row[key] for key in ("position", "lines", "broken_at", "has_ended")
            )
            stop = position + min(_STEP_BYTES, self._budget)
            file.seek(position)
            while position < stop and (line := file.readline(MAX_LINE_BYTES)):
                if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                    break
                record, lines = record_in(line), lines + 1
                if has_ended or (record.get("seq"), record.get("prev")) != (head.seq + 1, head.hash):
                    broken_at = broken_at or lines
                if record and abs(record["seq"]) < 1 << 62:
                    head = Head(record["seq"], record["hash"])
                    has_ended = record.get("type") == "seal" and "ending" in record
                    with suppress(ValueError, TypeError, OverflowError):
                        rows.add(record, position)
                position += len(line)
            rows.finish()
            if row["size"]:
                self._database.execute("UPDATE parts SET was_resumed = 1 WHERE id = ?", (row["id"],))
            self._budget -= position - row["position"]
            has_more = position >= stop
            # Only a part that has been read to its end counts as unchanged.
            state = (identity[0], None, None) if has_more else identity
            columns = "inode, changed, size, position, lines, seq, hash, broken_at, has_ended"
            values = (*state, position, lines, *head, broken_at, has_ended, row["id"])
            self._database.execute(
                f"UPDATE parts SET ({columns}) = ({', '.join('?' * 9)}) WHERE id = ?", values
            )
        return bool(has_more)

    def _remove(self, parts: list[int]) -> None:
        run = self._database.execute
        used = " UNION ".join(f"SELECT {column} FROM events WHERE part = :part" for column in _TEXT_COLUMNS)
        unused = " AND ".join(
            f"NOT EXISTS (SELECT 1 FROM events WHERE {name} = texts.id)" for name in _TEXT_COLUMNS
        )
        for part in parts:
            texts = [tuple(row) for row in run(used, {"part": part})]
            run("DELETE FROM commands WHERE event IN (SELECT id FROM events WHERE part = ?)", (part,))
            for table in ("events", "calls", "findings", "denials", "hosts", "grants", "gaps"):
                run(f"DELETE FROM {table} WHERE part = ?", (part,))
            run("DELETE FROM parts WHERE id = ?", (part,))
            self._database.executemany(f"DELETE FROM texts WHERE id = ? AND {unused}", texts)
        run("DELETE FROM sessions WHERE key NOT IN (SELECT session FROM parts)")


def _has_only_grown(part: Path, row: sqlite3.Row) -> bool:
    """Return whether what was read of a part is still there, as far as its size and its last record show."""
    with suppress(OSError), open(part, "rb", opener=open_stored) as file:
        identity = _identity(os.fstat(file.fileno()))
        if identity == (row["inode"], row["changed"], row["size"]):
            return True
        ending = f'{row["hash"]}"}}\n'.encode()
        is_same_end = os.pread(file.fileno(), len(ending), max(row["position"] - len(ending), 0)) == ending
        has_grown = identity[2] > (row["size"] or 0) and not row["has_ended"]
        return identity[0] == row["inode"] and has_grown and is_same_end
    return False
