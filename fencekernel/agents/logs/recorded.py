"""The calls in a recording, as the hook, the MCP proxy and `Guard` write one. docs/evidence.md defines it."""

from typing import cast, get_args

from fencekernel.agents.logs.reader import LogReader, integer, text, texts
from fencekernel.agents.logs.records import Record
from fencekernel.model.clock import parse_time
from fencekernel.model.errors import InputError
from fencekernel.model.session import CallKind, CallStatus, ToolCall

FORMAT_VERSION = 1


def call_from_json(record: Record) -> ToolCall:
    """A record that is not a whole call is a ValueError."""
    kind, status, start = record.get("kind"), record.get("status"), parse_time(record.get("start"))
    if kind not in get_args(CallKind) or status not in get_args(CallStatus) or start is None:
        raise ValueError("call")
    return ToolCall(
        text(record.get("id")) or "",
        text(record.get("tool")) or "",
        cast(CallKind, kind),
        start,
        parse_time(record.get("end")),
        cast(CallStatus, status),
        texts(record.get("commands")),
        texts(record.get("paths")),
        texts(record.get("urls")),
        cwd=text(record.get("cwd")),
        background=record.get("background") is True,
        subagent=text(record.get("subagent")),
    )


class RecordingReader(LogReader):
    agent = "other"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._asked: dict[str, ToolCall] = {}

    @staticmethod
    def recognises(record: Record) -> bool:
        return record.get("type") == "recording" and "schema" in record

    def feed(self, record: Record) -> None:
        kind = record.get("type")
        if kind == "recording" and record.get("schema") != FORMAT_VERSION:
            message = f"this fencekernel reads recordings of schema {FORMAT_VERSION}"
            raise InputError(message, source=self.source, line=self.line, hint="upgrade fencekernel")
        session = self.session(text(record.get("session")) if kind == "recording" else None)
        if kind == "recording":
            session.is_by_gate = record.get("source") in ("hook", "mcp-proxy")
        elif kind == "session":
            session.agent = text(record.get("agent")) or session.agent
            session.cwd, session.pid = text(record.get("cwd")), integer(record.get("pid"))
            for key in ("start", "end"):
                session.cover(parse_time(record.get(key)))
        elif kind == "call":
            self._call(record)
        elif kind == "seal" and "ending" in record:
            # The person was asked, and it never ran.
            for call in self._asked.values():
                call.status = "denied"

    def _call(self, record: Record) -> None:
        try:
            call, session = call_from_json(record), self.session(None)
        except ValueError:
            self.note("calls that could not be read were skipped")
            return
        session.calls[call.id] = call
        session.cover(call.start)
        session.cover(call.end)
        self._asked.pop(call.id, None)
        if record.get("decision") == "ask" and call.status == "unfinished" and not record.get("observed"):
            self._asked[call.id] = call
