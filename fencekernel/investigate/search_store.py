"""Searches stored sessions. The index narrows the events, and each is then read from its recording."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter

from fencekernel.evidence.chain import MAX_LINE_BYTES, record_in
from fencekernel.evidence.index.database import TextKind, milliseconds
from fencekernel.investigate.hits import Search, SearchHit
from fencekernel.investigate.patterns import EventQuery
from fencekernel.investigate.store import Store
from fencekernel.model.clock import LATEST
from fencekernel.model.codec import event_from_json
from fencekernel.model.errors import unreadable
from fencekernel.model.json_values import text
from fencekernel.system.files import open_stored
from fencekernel.text.display import plural

_LIST = "(SELECT value FROM json_each({}))"


class _Conditions:
    """Builds a WHERE clause that every hit meets. Values are always parameters."""

    def __init__(self) -> None:
        self.clauses: list[str] = []
        self.values: dict[str, object] = {}

    def value(self, value: object) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = text(value) or "" if isinstance(value, str) else value
        return f":{name}"

    def among(self, values: object) -> str:
        return _LIST.format(self.value(json.dumps(values)))

    def any_of(self, *selects: str) -> None:
        """Require an event to be among those that these statements select. Each can use its own index."""
        self.clauses.append(f"events.id IN ({' UNION ALL '.join(selects)})")


def _texts(kind: TextKind, test: str) -> str:
    return f"(SELECT id FROM texts WHERE kind = {kind.value} AND {test})"


def _path_test(where: _Conditions, glob: str) -> str:
    """Return a test that SQLite can make by itself, and that every path which the glob matches passes."""
    start, *rest = re.split(r"/?\*\*+/?|[*?]", glob)
    if len(start) > 1:
        return f"text >= {where.value(start)} AND text < {where.value(start + chr(0x10FFFF))}"
    # A name in an unknown folder has no slash before it.
    return f"instr(text, {where.value(max(rest, key=len, default='').strip('/'))})"


def _narrow(where: _Conditions, search: Search, index: sqlite3.Connection) -> None:
    wanted = search.events
    having = "SELECT id FROM events WHERE {} IN {}".format
    commands = "SELECT event FROM commands WHERE instr({}, {})".format
    if wanted.paths:
        found = [
            row[0]
            for glob in wanted.path_globs
            for row in index.execute(
                _texts(TextKind.PATH, f"{_path_test(where, glob)} AND has_path(text)")[1:-1], where.values
            )
        ]
        paths = where.among(found)
        where.any_of(having("path", paths), having("target", paths))
    if wanted.addresses:
        places = _texts(TextKind.DESTINATION, "has_destination(text)")
        names = (commands("lower(text)", where.value(name)) for name in wanted.host_names)
        where.any_of(having("address", places), having("host", places), *names)
    if wanted.programs:
        pieces = (max(re.split(r"\[.*\]|[*?]", name), key=len) for name in wanted.programs)
        named = " OR ".join(f"instr(text, {where.value(piece)})" for piece in pieces)
        started = having("path", _texts(TextKind.PATH, f"({named}) AND has_program(text)"))
        where.any_of(
            having("program", _texts(TextKind.PROGRAM, "has_program(text)")), f"{started} AND kind = 'exec'"
        )
    if wanted.commands:
        where.any_of(*(commands("text", where.value(command)) for command in wanted.commands))
    if search.sessions:
        starts = " OR ".join(
            f"instr(id, {value}) = 1 OR key = {value}" for value in map(where.value, search.sessions)
        )
        where.clauses.append(
            f"part IN (SELECT id FROM parts WHERE session IN (SELECT key FROM sessions WHERE {starts}))"
        )
    if search.calls:
        calls = f"FROM calls WHERE name IN {where.among(search.calls)}"
        where.clauses.append(f"part IN (SELECT part {calls}) AND call IN (SELECT id {calls})")
    if wanted.outcomes and "ok" not in wanted.outcomes:
        where.clauses.append(f"outcome IN {where.among(wanted.outcomes)}")


def _filter(where: _Conditions, wanted: EventQuery, time: str) -> None:
    if wanted.kinds:
        where.clauses.append(f"kind IN {where.among(wanted.kinds)}")
    if wanted.users:
        named = f"SELECT uid FROM sessions WHERE user IN {where.among(wanted.users)}"
        where.clauses.append(f"(events.uid IN {where.among(sorted(wanted.uids))} OR events.uid IN ({named}))")
    for comparison, moment in ((">=", wanted.since), ("<=", wanted.until)):
        if moment is not None:
            where.clauses.append(f"{time} {comparison} {where.value(milliseconds(moment))}")


def search_store(
    store: Store,
    index: sqlite3.Connection,
    search: Search,
    *,
    latest_first: bool = False,
    limit: int | None = None,
) -> list[SearchHit]:
    wanted, where = search.events, _Conditions()
    index.create_function("has_path", 1, wanted.has_path)
    index.create_function("has_program", 1, wanted.has_program)
    index.create_function("has_destination", 1, lambda text: wanted.has_destination(text, any_port=True))
    _narrow(where, search, index)
    # The plus keeps SQLite from walking all the events in order of time, to find a few.
    time = "+time" if where.clauses else "time"
    _filter(where, wanted, time)
    order = "DESC" if latest_first else ""
    condition = " AND ".join(where.clauses) or "1"
    statement = f"SELECT part, position FROM events WHERE {condition} ORDER BY {time} {order}, id {order}"
    rows = index.execute(statement, where.values)
    return list(islice((hit for hit in _read(store, index, rows) if wanted.admits(hit.event)), limit))


def _read(store: Store, index: sqlite3.Connection, rows: sqlite3.Cursor) -> Iterator[SearchHit]:
    about = """
        SELECT folder, name, key, sessions.id, agent FROM parts JOIN sessions ON key = session
        WHERE parts.id = ?"""
    for number, positions in groupby(rows, itemgetter(0)):
        part = index.execute(about, (number,)).fetchone()
        path = store.path_of(part)
        try:
            with open(os.fspath(path), "rb", opener=open_stored) as file:
                for _, position in positions:
                    file.seek(position)
                    record = record_in(file.readline(MAX_LINE_BYTES))
                    if not record:
                        raise sqlite3.DatabaseError(f"the index does not agree with {path}")
                    with suppress(ValueError, TypeError, OverflowError):
                        call, confidence = text(record.get("tool_call")), text(record.get("confidence"))
                        yield SearchHit(
                            event_from_json(record), part["id"], part["agent"], call, confidence, part["key"]
                        )
        except FileNotFoundError:
            # It was removed for its age just now.
            continue
        except OSError as error:
            raise unreadable(path, error) from None


def reasons_for_no_hit(index: sqlite3.Connection, search: Search) -> Iterator[str]:
    """Yield what a responder must know before taking an empty answer as an all-clear."""
    wanted = search.events
    for name in search.sessions:
        if not index.execute(
            "SELECT 1 FROM sessions WHERE instr(id, :name) = 1 OR key = :name", {"name": text(name)}
        ).fetchone():
            yield f"no stored session has an id that starts with {name}"
    span = {"since": milliseconds(wanted.since or 0), "until": milliseconds(wanted.until or LATEST)}
    during = "SELECT key FROM sessions WHERE last >= :since AND first <= :until"
    if not index.execute(during, span).fetchone():
        yield "no stored session was active in that time"
    statement = f"""
        SELECT message, count(DISTINCT session) FROM gaps JOIN parts ON parts.id = part
        WHERE session IN ({during}) GROUP BY message ORDER BY 2 DESC LIMIT 5"""
    for message, count in index.execute(statement, span):
        yield f"gap in {plural(count, 'session')}: {message}"
