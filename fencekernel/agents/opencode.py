"""Reads OpenCode's sessions, which are all in one SQLite database."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fencekernel.agents.logs.reader import LogReader, all_text
from fencekernel.agents.tools import call_from_arguments, patched_files
from fencekernel.model.clock import LATEST
from fencekernel.model.json_values import JsonObject, integer, mapping, text, texts
from fencekernel.model.session import CallStatus, Session

if TYPE_CHECKING:
    from sqlite3 import Connection

_SEARCH_TOOLS = ("grep", "glob", "list")
_DENIAL = re.compile(r"The user (?:rejected permission|has specified a rule)")
# A session's row is not touched during a long call, so sessions count as active for this long after it.
_ACTIVE_SECONDS = 86_400
_MAX_SUBAGENT_DEPTH = 16
# The newest come first, since results are kept only up to a limit.
_SESSIONS = """
SELECT substr(id, 1, 256), substr(parent_id, 1, 256), substr(directory, 1, 4096), substr(version, 1, 64),
    CAST(time_created AS INTEGER), CAST(time_updated AS INTEGER) AS updated
FROM session ORDER BY updated DESC
"""
_PARTS = "SELECT rowid, id, time_created FROM part WHERE session_id = ? AND time_updated >= ? ORDER BY rowid"
_PART = """
SELECT part.data, message.data LIKE '%"role":"user"%'
FROM part LEFT JOIN message ON message.id = part.message_id WHERE part.rowid = ?
"""
_NEWER_CALLS = (
    """SELECT 1 FROM session_message WHERE session_id = ? AND data LIKE '%"type":"tool"%' LIMIT 1"""
)


def database_records(database: "Connection", since: float) -> Iterator[JsonObject]:
    """Yield a record for each session, and for each of its parts that has changed since that time."""
    # A view of the same name could run for ever.
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if not tables >= {"session", "message", "part"}:
        return
    rows = {row[0]: row for row in database.execute(_SESSIONS)}
    parents = {name: row[1] for name, row in rows.items()}
    for own_id, _, folder, version, created, updated in rows.values():
        if (_seconds(updated) or 0) < since - _ACTIVE_SECONDS:
            continue
        root = own_id
        for _ in range(_MAX_SUBAGENT_DEPTH):
            root = parents.get(root) or root
        common = {"session": root, "subagent": None if root == own_id else own_id, "cwd": folder}
        yield {"opencode": "session", "version": version, "time": created, **common}
        has_parts = False
        for row, part_id, time in database.execute(_PARTS, (own_id, since * 1000)):
            has_parts = True
            try:
                data, is_users = database.execute(_PART, [row]).fetchone()
            except database.DataError:
                # A row that is too big counts as broken, and must not hide those after it.
                data, is_users = "", False
            yield {
                "opencode": "part",
                "id": part_id,
                "time": time,
                "by_user": is_users,
                **common,
                "part": _part(data),
            }
        if (
            not (has_parts or since)
            and "session_message" in tables
            and database.execute(_NEWER_CALLS, [own_id]).fetchone()
        ):
            yield {"opencode": "newer", **common}


def _part(data: str) -> JsonObject | None:
    """Return a part without its images and diffs, or None if it is broken."""
    try:
        part = mapping(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        return None
    state = mapping(part.get("state"))
    state.pop("attachments", None)
    state["exit"] = mapping(state.pop("metadata", None)).get("exit")
    part.pop("url", None)
    return part


def _seconds(milliseconds: object) -> float | None:
    count = integer(milliseconds)
    return count / 1000 if count and count < LATEST * 1000 else None


class OpenCodeReader(LogReader):
    """Reads what `database_records` yields. A part that has changed comes again, and replaces its call."""

    agent = "opencode"

    @staticmethod
    def recognises(record: JsonObject) -> bool:
        return record.get("opencode") == "session"

    def feed(self, record: JsonObject) -> None:
        session, time = self.session(text(record.get("session"))), _seconds(record.get("time"))
        session.cover(time)
        part = mapping(record.get("part"))
        if record.get("opencode") == "session":
            if not record.get("subagent"):
                session.cwd, session.version = text(record.get("cwd")), text(record.get("version"))
        elif record.get("opencode") == "newer":
            self.note(f"session {session.id} has its calls in a table that this version does not know")
        elif time is None or not part:
            self.note("broken rows; a tool call may be missing")
        elif part.get("type") == "tool":
            self._call(session, record, part, time)
        elif part.get("type") != "text":
            self.note_if_call(session, part)
        # The model wrote a subagent's prompt, and OpenCode itself the synthetic parts, such as a file's text.
        elif record.get("by_user") and part.get("synthetic"):
            self.add_message(session, "attachment", time, all_text(part.get("text")), "an added message")
        elif record.get("by_user") and not record.get("subagent"):
            self.add_message(session, "prompt", time, all_text(part.get("text")))

    def _call(self, session: Session, record: JsonObject, part: JsonObject, created: float) -> None:
        state, tool = mapping(part.get("state")), text(part.get("tool")) or "?"
        if state.get("status") == "pending":
            # The model is still writing its arguments.
            return
        given, times = mapping(state.get("input")), mapping(state.get("time"))
        start = min(created, _seconds(times.get("start")) or created)
        call_id = text(part.get("callID") or record.get("id")) or f"line-{self.line}"
        # Some providers number their calls from the start in each reply.
        if (known := session.calls.get(call_id)) and abs(known.start - start) > 1:
            call_id = f"{call_id}-{record.get('id')}"
        call = call_from_arguments(call_id, tool, start, {"file_path": given.get("filePath")} | given)
        if tool in _SEARCH_TOOLS:
            call.kind, call.paths = "search", call.paths or ["."]
        elif tool in ("apply_patch", "patch"):
            call.kind, call.paths = "write", texts(patched_files(all_text(given.get("patchText"))))
        elif call.kind == "shell" and tool != "bash":
            call.kind = "other"
        folder = text(record.get("cwd"))
        call.cwd = call.cwd if (call.cwd or "").startswith("/") else "/".join(texts(folder, call.cwd)) or None
        call.subagent, call.status = text(record.get("subagent")), _status(tool, state)
        if end := _seconds(times.get("end")):
            call.end = max(end, start)
        session.put(call)
        session.cover(call.end)
        if state.get("output"):
            self.add_result(session, call, all_text(state["output"]))


def _status(tool: str, state: JsonObject) -> CallStatus:
    if tool == "invalid":
        return "invalid"
    if state.get("status") == "error":
        return "denied" if _DENIAL.match(text(state.get("error")) or "") else "failed"
    if state.get("status") == "completed":
        return "failed" if state.get("exit") else "ok"
    return "unfinished"


READER = OpenCodeReader
