"""Answers the dashboard's questions. Arguments are JSON values, since they may come from another process."""

import os
import sqlite3
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fencekernel.evidence.keys import PublicKey
from fencekernel.evidence.layout import is_being_written, parts_in
from fencekernel.evidence.reader import StoredSession, report_of
from fencekernel.evidence.verify import STATUSES, verify
from fencekernel.investigate.hits import Search, SearchHit
from fencekernel.investigate.patterns import EventQuery
from fencekernel.investigate.search_store import search_store
from fencekernel.investigate.store import SessionRow, Store
from fencekernel.model.clock import WHEN_HINT, parse_when
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.report.html import lanes_of
from fencekernel.report.timeline import Timeline
from fencekernel.report.view import ReportView
from fencekernel.report.wording import describe_gap

PAGE_SIZE = 100
MAX_PAGES = 1000


class Evidence(NamedTuple):
    """Whether a recording verifies. `status` is one of `evidence verify`, or "unchecked" with no key."""

    status: str
    message: str

    @property
    def is_altered(self) -> bool:
        return self.status in ("cut", "reordered", "edited")


class SessionPage(NamedTuple):
    """One session, ready to show."""

    row: SessionRow
    evidence: Evidence
    view: ReportView
    lanes: list[dict[str, Any]]


class SearchPage(NamedTuple):
    """One page of hits, the latest first."""

    hits: list[SearchHit]
    has_more: bool
    alterations: list[Gap]


def moment_in(form: Mapping[str, str], name: str) -> float | None:
    moment = parse_when(form[name]) if form.get(name) else None
    if form.get(name) and moment is None:
        raise InputError(f"{form[name]!r} is not a time", hint=WHEN_HINT)
    return moment


def _stamp(parts: list[Path]) -> tuple[object, ...]:
    """Return a value that changes when a recording's files do."""
    folders = dict.fromkeys(part.parent for part in parts)
    files = [entry.stat() for folder in folders for entry in os.scandir(folder)]
    return (
        *((status.st_ino, status.st_size, status.st_ctime_ns) for status in files),
        *map(is_being_written, parts),
    )


class StoreQueries:
    """Reads the store for the dashboard. `key` checks the recordings' signatures."""

    def __init__(self, folder: str, key: PublicKey | None) -> None:
        self._store, self._key = Store(folder), key
        self._read = lru_cache(maxsize=4)(self._read_session)

    def handlers(self) -> dict[str, Callable[..., object]]:
        return {name: getattr(self, name) for name in ("sessions", "session", "search", "version")}

    def sessions(self) -> tuple[list[SessionRow], list[str]]:
        """Return the sessions, and what could not be read."""
        store = self._store
        rows, altered = store.ask(lambda index: (store.sessions(index), store.alterations(index)))
        return rows, [*map(describe_gap, altered[:10]), *store.warnings]

    def version(self, key: str) -> str:
        """Return text that changes when a session does; or with no key, when any does."""
        statement = "SELECT count(*), total(size), max(changed) FROM parts WHERE :key IN ('', session)"
        return self._store.ask(
            lambda index: str(tuple(index.execute(statement, {"key": str(key)}).fetchone()))
        )

    def session(self, key: str) -> SessionPage | None:
        def find(index: sqlite3.Connection) -> tuple[SessionRow | None, list[Path]]:
            row = next((row for row in self._store.sessions(index) if row.key == key), None)
            parts = index.execute(
                "SELECT * FROM parts WHERE session = ? ORDER BY folder, length(name), name", (str(key),)
            )
            return row, list(map(self._store.path_of, parts))

        row, parts = self._store.ask(find)
        return row and SessionPage(row, *self._read(tuple(parts), _stamp(parts)))

    def _read_session(
        self, parts: tuple[Path, ...], _stamp: object
    ) -> tuple[Evidence, ReportView, list[dict[str, Any]]]:
        timeline = Timeline(masked=True)
        summary = StoredSession(list(parts)).replay(timeline)
        view = ReportView(report_of([summary]), masked=True)
        return self._evidence(parts), view, list(lanes_of(view, summary, timeline))

    def _evidence(self, parts: tuple[Path, ...]) -> Evidence:
        folders = dict.fromkeys(part.parent for part in parts)
        results = [result for folder in folders for result in verify(parts_in(folder), self._key)]
        worst = max(results, key=lambda result: STATUSES.index(result.status))
        where = f"{worst.part.name}{f', line {worst.line}' if worst.line else ''}"
        if self._key is None and worst.status == "intact":
            return Evidence(
                "unchecked", "the hash chain is whole. If it is signed, start the dashboard with --key"
            )
        signed = (
            f", signed by the key {self._key.fingerprint}" if self._key and worst.status == "intact" else ""
        )
        return Evidence(worst.status, f"{where}: {worst.message}{signed}")

    def search(self, form: dict[str, str], page: int) -> SearchPage:
        def given(name: str) -> tuple[str, ...]:
            return (str(form[name]),) if form.get(name) else ()

        wanted = EventQuery(
            moment_in(form, "since"),
            moment_in(form, "until"),
            kinds=given("kind"),
            outcomes=given("outcome"),
            paths=given("path"),
            addresses=given("address"),
            programs=given("program"),
            commands=given("command"),
            users=given("user"),
        )
        search, start = Search(wanted, given("session"), given("call")), min(int(page), MAX_PAGES) * PAGE_SIZE

        def answer(index: sqlite3.Connection) -> SearchPage:
            hits = search_store(self._store, index, search, latest_first=True, limit=start + PAGE_SIZE + 1)[
                start:
            ]
            return SearchPage(hits[:PAGE_SIZE], len(hits) > PAGE_SIZE, self._store.alterations(index))

        return self._store.ask(answer)
