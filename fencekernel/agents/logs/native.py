"""Reads fencekernel's own session format, for any other agent. docs/sessions.md defines it."""

import re

from fencekernel.agents.logs.reader import LogReader, all_text
from fencekernel.agents.tools import call_from_arguments
from fencekernel.model.clock import LATEST, parse_time
from fencekernel.model.errors import check_schema
from fencekernel.model.json_values import JsonObject, integer, text, texts
from fencekernel.model.session import CallStatus, ToolCall

FORMAT_VERSION = 1
_STATUSES: dict[str, CallStatus] = {
    **dict.fromkeys(("ok", "success", "succeeded", "completed", "done"), "ok"),
    **dict.fromkeys(("failed", "failure", "error"), "failed"),
    **dict.fromkeys(("denied", "refused", "rejected", "blocked"), "denied"),
}
_NOT_ENDED = ("unfinished", "running", "started", "queued", "pending", "in_progress")
_TARGET_KEYS = ("command", "cmd", "url", "read", "write")
_HAS_ZONE = re.compile(r"(?:Z|:\d\d(?:[.,]\d+)? ?[+-]\d\d(?::?\d\d)?)$")


def _targets(call: ToolCall) -> set[str]:
    return {*call.commands, *call.paths, *call.urls}


def _adds_target(later: ToolCall, call: ToolCall) -> bool:
    """Return whether `later` names something new, or writes what `call` only read."""
    return not _targets(later) <= _targets(call) or (call.kind, later.kind) == ("read", "write")


class NativeReader(LogReader):
    """Reads `session`, `prompt` and `call` lines. A later line with a call's id updates that call."""

    agent = "other"

    @staticmethod
    def recognises(record: JsonObject) -> bool:
        return record.get("type") == "session" and "schema" in record

    def feed(self, record: JsonObject) -> None:
        if record.get("type") == "session":
            self._header(record)
        elif record.get("type") == "call":
            self._call(record)
        elif record.get("type") == "prompt":
            session = self.session(text(record.get("session")))
            time = self._time(record, "time") or session.end or 0
            self.add_message(session, "prompt", time, all_text(record.get("text")))
        else:
            self.note('lines whose "type" is not "session", "prompt" or "call" were skipped')

    def _time(self, record: JsonObject, key: str) -> float | None:
        """Read ISO 8601, or Unix seconds or milliseconds. As seconds, the latter would be after 9999."""
        value = record.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d{9,14}(?:\.\d+)?", value):
            value = float(value)
        if isinstance(value, int | float) and 0 < value < LATEST * 1000:
            return float(value) if value < LATEST else value / 1000
        time = parse_time(value)
        if time is None and value:
            self.note(f'"{key}" is not a time, and was ignored; write it like 2027-01-15T08:00:00Z')
        elif time is not None and not _HAS_ZONE.search(str(value)):
            self.note("times with no zone were taken as UTC; end them in Z, or an offset such as +01:00")
        return time

    def _header(self, record: JsonObject) -> None:
        check_schema(record.get("schema"), FORMAT_VERSION, "sessions", self.source, self.line)
        session = self.session(text(record.get("id")))
        session.agent = text(record.get("agent")) or session.agent
        session.cwd = text(record.get("cwd")) or session.cwd
        session.pid = integer(record.get("pid")) or session.pid
        session.cover(self._time(record, "start"))
        session.cover(self._time(record, "end"))

    def _described_call(self, record: JsonObject, call_id: str, start: float) -> ToolCall:
        """Return the call that this line describes by itself."""
        for key in _TARGET_KEYS:
            value = record.get(key)
            words = value if isinstance(value, list) else [value]
            if value is not None and not all(isinstance(word, str) for word in words):
                self.note(f'what is not text in "{key}" was ignored; write a string, or a list of strings')
        given = {key: record.get(key) for key in ("command", "cmd", "url", "cwd")}
        call = call_from_arguments(call_id, text(record.get("tool")) or "tool", start, given)
        call.paths = texts(record.get("read"), record.get("write"))
        if call.paths and not call.commands:
            call.kind = "write" if record.get("write") else "read"
        return call

    def _call(self, record: JsonObject) -> None:
        session = self.session(text(record.get("session")))
        call_id = text(record.get("id")) or str(integer(record.get("id")) or "")
        call, start, end = session.calls.get(call_id), self._time(record, "start"), self._time(record, "end")
        if call is None:
            if not call_id or start is None:
                self.note('calls with no "id" or no "start" were skipped')
                return
            call = self.add_call(session, self._described_call(record, call_id, start))
        elif _adds_target(self._described_call(record, call_id, call.start), call):
            self.note(
                'a later line gave a call a new command, path or URL, which was ignored; use a new "id"'
            )
        session.note_change(call)
        call.background |= record.get("background") is True
        if end is not None:
            call.end, call.status = max(end, call.start), "ok" if call.status == "unfinished" else call.status
            session.cover(end)
        status = "" if record.get("status") is None else str(record["status"]).strip().lower()
        if status in _STATUSES:
            call.status = _STATUSES[status]
        elif status and (end is not None or status not in _NOT_ENDED):
            self.note('a "status" that is not "ok", "failed" or "denied" was ignored')
        if record.get("result") is not None:
            self.add_result(session, call, all_text(record["result"]))
