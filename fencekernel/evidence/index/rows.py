"""Turns the records of one part of a recording into the index's rows."""

import json
import sqlite3
from functools import lru_cache

from fencekernel.evidence.index.database import TextKind, milliseconds
from fencekernel.model import codec
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.clock import parse_time
from fencekernel.model.finding import rank
from fencekernel.model.json_values import JsonObject, integer, objects, strings, text, typed
from fencekernel.policy.network import parse_destination

_MAX_INTEGER = 1 << 62


def _time(record: JsonObject, key: str = "time") -> int | None:
    return milliseconds(parse_time(record.get(key)))


def _number(value: object) -> int | None:
    found = integer(value)
    return found if found is None or found < _MAX_INTEGER else None


class PartRows:
    """Adds one part's records. `add` raises ValueError or TypeError for a malformed one."""

    def __init__(self, database: sqlite3.Connection, part: int, session: str) -> None:
        self._run, self._many = database.execute, database.executemany
        self._part, self._session = part, session
        self._text_id = lru_cache(maxsize=1 << 16)(self._find_text)
        self._call_id = lru_cache(maxsize=1024)(self._find_call)
        self._events: list[tuple[object, ...]] = []
        self._commands: list[tuple[int, str | None]] = []
        self._next_event = self._run("SELECT coalesce(max(id), 0) + 1 FROM events").fetchone()[0]
        self._times: list[int] = []
        self._user: str | None = None

    def _find_text(self, kind: TextKind, value: str | None) -> int | None:
        if (stored := text(value)) is None:
            return None
        row = self._run("SELECT id FROM texts WHERE kind = ? AND text = ?", (kind, stored)).fetchone()
        return row[0] if row else self._run("INSERT INTO texts VALUES (NULL, ?, ?)", (kind, stored)).lastrowid

    def _find_call(self, name: str | None) -> int | None:
        if (stored := text(name)) is None:
            return None
        key = self._part, stored
        row = self._run("SELECT id FROM calls WHERE part = ? AND name = ?", key).fetchone()
        return row[0] if row else self._run("INSERT INTO calls VALUES (NULL, ?, ?)", key).lastrowid

    def add(self, record: JsonObject, position: int) -> None:
        match record.get("type"):
            case "event":
                self._event(record, position)
            case "call":
                self._call_id(record.get("id"))
            case "session":
                self._describe(record)
            case "finding":
                self._finding(record)
            case "run":
                self._denials(record)
            case "capabilities":
                self._capabilities(CapabilitySet.from_dict(record))
            case "policy-changed":
                change = codec.change_from_json(record)
                row = self._part, _time(record), text(change.grant.id), json.dumps(change.to_dict())
                self._run("INSERT INTO grants VALUES (?, ?, ?, ?)", row)
            case "gap":
                gap = codec.gap_from_json(record)
                values = self._part, _time(record), text(gap.kind), text(gap.message), _number(gap.count)
                self._run("INSERT INTO gaps VALUES (?, ?, ?, ?, ?)", values)

    def _event(self, record: JsonObject, position: int) -> None:
        get, find, time = record.get, self._text_id, _time(record)
        if time is None:
            raise ValueError("time")
        kind, outcome = text(get("kind")), text(get("outcome"))
        command = text(" ".join(strings(record, "argv"))) if "argv" in record else None
        changes = kind in ("rename", "delete", "link") or get("access") in ("write", "read-write")
        address = host = None
        if "address" in record or "host" in record:
            address, host = (find(TextKind.DESTINATION, get(key)) for key in ("address", "host"))
            if kind == "connect" and outcome != "denied":
                self._host(text(get("host")) or text(get("address")) or "", time)
        self._events.append((
            self._next_event, self._part, position, time, kind, changes, _number(get("uid")),
            self._call_id(get("tool_call")),
            None if outcome == "ok" else outcome, find(TextKind.PROGRAM, get("exe")),
            find(TextKind.PATH, get("path")), find(TextKind.PATH, get("target")), address, host,
        ))  # fmt: skip
        if command:
            self._commands.append((self._next_event, command))
        self._next_event += 1
        self._times.append(time)
        self._user = self._user or text(get("user"))

    def _host(self, destination: str, time: int) -> None:
        found = None if destination.startswith("unix:") else parse_destination(destination)
        if found and not found.is_loopback and found.host != "localhost" and found.port not in (0, 53):
            is_address = not isinstance(found.host, str)
            row = self._part, str(found.host).partition("/")[0], time, is_address
            self._run("INSERT OR IGNORE INTO hosts VALUES (?, ?, ?, ?)", row)

    def _capabilities(self, used: CapabilitySet) -> None:
        """Keep only the addresses that a baseline would. Those of an API or a registry keep changing."""
        names = list(filter(None, map(text, used.used["host"])))
        keep = "SELECT value FROM json_each(?)"
        self._run(
            f"DELETE FROM hosts WHERE part = ? AND is_address AND name NOT IN ({keep})",
            (self._part, json.dumps(names)),
        )
        rows = ((self._part, name, milliseconds(min(used.time, 1e12))) for name in names)
        self._many("INSERT OR IGNORE INTO hosts VALUES (?, ?, ?, 0)", rows)
        self._set(manifest=text(used.manifest))

    def _set(self, **columns: object) -> None:
        changes = ", ".join(f"{name} = coalesce(?, {name})" for name in columns)
        self._run(f"UPDATE sessions SET {changes} WHERE key = ?", (*columns.values(), self._session))

    def _describe(self, record: JsonObject) -> None:
        user, agent, workspace, home = (text(record.get(key)) for key in ("user", "agent", "cwd", "home"))
        self._set(
            user=user, agent=agent, workspace=workspace, home=home, has_log=record.get("has_log") is not False
        )
        self._times += filter(None, (_time(record, "start"), _time(record, "end")))

    def _finding(self, record: JsonObject) -> None:
        found = codec.finding_from_json(record)
        texts = map(text, (found.rule, found.title, found.action, found.resource, found.tool_call))
        row = (self._session, text(found.id), self._part, milliseconds(found.time), rank(found.severity))
        values = (*row, found.confidence, *texts, found.suppressed is not None)
        self._run(f"INSERT OR REPLACE INTO findings VALUES ({', '.join('?' * len(values))})", values)

    def _denials(self, record: JsonObject) -> None:
        self._set(manifest=text(record.get("name")))
        # A run lists its denials when it ends.
        if "ended" not in record and not record.get("denials"):
            return
        self._run("UPDATE parts SET has_run = 1 WHERE id = ?", (self._part,))
        self._run("DELETE FROM denials WHERE part = ?", (self._part,))
        for denial in objects(record, "denials"):
            if denial.get("incidental") is not True:
                texts = (text(denial.get(key)) for key in ("action", "resource", "mend", "protection"))
                row = self._part, _time(record, "ended"), *texts, _number(typed(denial, "count", int, 1))
                self._run("INSERT INTO denials VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def finish(self) -> None:
        self._many(f"INSERT INTO events VALUES ({', '.join('?' * 14)})", self._events)
        self._many("INSERT INTO commands VALUES (?, ?)", self._commands)
        self._run("UPDATE parts SET events = events + ? WHERE id = ?", (len(self._events), self._part))
        if self._times:
            span = "first = min(coalesce(first, :first), :first), last = max(coalesce(last, 0), :last)"
            values = {
                "first": min(self._times),
                "last": max(self._times),
                "user": self._user,
                "key": self._session,
            }
            self._run(f"UPDATE sessions SET {span}, user = coalesce(user, :user) WHERE key = :key", values)
