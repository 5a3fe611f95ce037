"""Sums up a host's stored sessions since a time: who ran what, and what needs attention."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from functools import cache

from fencekernel.detect.context import Context
from fencekernel.evidence.index.database import milliseconds
from fencekernel.investigate.store import SessionRow, Store
from fencekernel.model.clock import rfc3339
from fencekernel.model.finding import SEVERITIES, rank
from fencekernel.model.json_values import JsonObject, present
from fencekernel.model.session import Session
from fencekernel.policy.network import parse_destination

_STATES = {"unfinished": "a recorder stopped unexpectedly, so the recording lacks its end"}
_KEYS = {"read": "filesystem.read", "write": "filesystem.write", "exec": "process.execute"}


def _time(milliseconds: int | None) -> str:
    return rfc3339((milliseconds or 0) / 1000)


class Digest:
    """The parts of the digest, as JSON values. Their texts were masked when they were recorded."""

    def __init__(self, store: Store, index: sqlite3.Connection, since: float) -> None:
        self._store, self._index, self._since = store, index, since
        everything = store.sessions(index)
        self.stored_count, self.latest = len(everything), max((row.last for row in everything), default=0)
        self._rows = {row.key: row for row in everything if row.last >= since or row.state == "live"}

    def _select(self, statement: str) -> Iterator[tuple[SessionRow, sqlite3.Row]]:
        """Yield the rows of the sessions in the period. The statement may use :since."""
        rows = self._index.execute(statement, {"since": milliseconds(self._since)})
        return ((self._rows[row["session"]], row) for row in rows if row["session"] in self._rows)

    def to_dict(self) -> JsonObject:
        return {
            "schema": 1,
            "since": rfc3339(self._since),
            "stored_sessions": self.stored_count,
            "latest": rfc3339(self.latest) if self.latest else None,
            "altered": [
                present({"file": gap.source, "line": gap.line, "session": gap.session})
                for gap in self._store.alterations(self._index)
            ],
            "activity": self._activity(),
            "findings": self._findings(),
            "refused": self._refused(),
            "new_hosts": self._new_hosts(),
            "grants": self._grants(),
            "gaps": self._gaps(),
        }

    def _activity(self) -> list[JsonObject]:
        groups: dict[tuple[str, str, str, str | None], list[SessionRow]] = {}
        for row in self._rows.values():
            groups.setdefault((row.user, row.host, row.agent, row.workspace), []).append(row)
        return [
            present(dict(zip(("user", "host", "agent", "workspace"), key, strict=True)))
            | {"sessions": len(rows), "live": sum(row.state == "live" for row in rows)}
            | {"calls": sum(row.calls for row in rows), "events": sum(row.events for row in rows)}
            for key, rows in sorted(groups.items(), key=lambda group: -sum(row.events for row in group[1]))
        ]

    def _findings(self) -> list[JsonObject]:
        grave = f"time >= :since AND severity >= {rank('medium')} AND NOT is_suppressed"
        return [
            {key: row[key] for key in ("id", "confidence", "rule", "title", "action", "resource")}
            | {"severity": SEVERITIES[row["severity"]], "time": _time(row["time"]), "tool_call": row["call"]}
            | {"session": session.id, "user": session.user, "agent": session.agent}
            for session, row in self._select(
                f"SELECT * FROM findings WHERE {grave} ORDER BY severity DESC, time DESC"
            )
        ]

    def _refused(self) -> list[JsonObject]:
        counts: Counter[tuple[str | None, ...]] = Counter()
        of_runs = "SELECT session, denials.* FROM denials JOIN parts ON parts.id = part"
        for session, row in self._select(of_runs):
            fix = None if row["protection"] else row["fix"]
            counts[row["action"], row["resource"], fix, row["protection"], session.manifest] += (
                row["count"] or 1
            )
        counts.update(self._refused_outside_runs())
        keys = ("action", "resource", "fix", "protection", "manifest")
        return [
            present(dict(zip(keys, key, strict=True))) | {"count": count}
            for key, count in counts.most_common()
        ]

    def _refused_outside_runs(self) -> Iterator[tuple[str | None, ...]]:
        """Yield the refusals with no stored advice: an installed profile's, or an unfinished run's."""
        context = cache(lambda workspace, home: Context(Session("", "", ""), workspace, home, None))
        statement = """
            SELECT session, events.kind, text, changes FROM events JOIN parts ON parts.id = part
            JOIN texts ON texts.id = coalesce(target, path, host, address)
            WHERE outcome = 'denied' AND +time >= :since AND NOT has_run"""
        for session, row in self._select(statement):
            name, fix, protection = row["text"], None, None
            action = (
                row["kind"] if row["kind"] in ("exec", "connect") else "write" if row["changes"] else "read"
            )
            if action == "connect":
                place = parse_destination(name)
                key = "domains" if place and isinstance(place.host, str) else None
                fix = key and f"add {json.dumps(name)} to capabilities.network.{key}"
            elif name.startswith("/"):
                traits = context(session.workspace, session.home).traits(name)
                if traits.uses and not traits.protection:
                    continue
                if traits.protection and (traits.protection.hides or action == "write"):
                    protection = traits.protection.name
                else:
                    fix = f"add {json.dumps(name)} to capabilities.{_KEYS[action]}"
            yield action, name, fix, protection, session.manifest

    def _new_hosts(self) -> list[JsonObject]:
        """Return the hosts that no stored session had reached before the period."""
        statement = """
            SELECT session, hosts.name, min(time) AS first FROM hosts JOIN parts ON parts.id = part
            GROUP BY hosts.name HAVING first >= :since ORDER BY first DESC"""
        return [
            {"host": row["name"], "first": _time(row["first"]), "session": session.id, "user": session.user}
            for session, row in self._select(statement)
        ]

    def _grants(self) -> list[JsonObject]:
        """Return each grant that was given or ended in the period, as it last was."""
        statement = """
            SELECT session, members, max(time) AS last FROM grants JOIN parts ON parts.id = part
            GROUP BY grants.id HAVING last >= :since ORDER BY last DESC"""
        return [
            json.loads(row["members"])["grant"] | {"session": session.id}
            for session, row in self._select(statement)
        ]

    def _gaps(self) -> list[JsonObject]:
        sessions: dict[tuple[str, str], set[str]] = {}
        statement = """
            SELECT session, kind, message FROM gaps JOIN parts ON parts.id = part
            WHERE coalesce(time, :since) >= :since"""
        for session, row in self._select(statement):
            sessions.setdefault((row["kind"], row["message"]), set()).add(session.key)
        for session in self._rows.values():
            if session.state in _STATES:
                sessions.setdefault(("evidence", _STATES[session.state]), set()).add(session.key)
        # What a log never shows is said of every session, so losses come first.
        ordered = sorted(sessions.items(), key=lambda gap: (gap[0][0] in ("coverage", "path"), -len(gap[1])))
        return [
            {"kind": kind, "message": message, "sessions": len(keys)} for (kind, message), keys in ordered
        ]
