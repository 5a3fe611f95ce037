"""Reads the calls that the hook, the MCP proxy and `Guard` record. docs/evidence.md defines the format."""

from fencekernel.agents.logs.reader import LogReader
from fencekernel.model.clock import parse_time
from fencekernel.model.codec import call_from_json
from fencekernel.model.errors import check_schema
from fencekernel.model.json_values import JsonObject, integer, text
from fencekernel.model.session import ToolCall

FORMAT_VERSION = 1


class RecordingReader(LogReader):
    """Reads a recording as an agent's log."""

    agent = "other"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._asked: dict[str, ToolCall] = {}

    @staticmethod
    def recognises(record: JsonObject) -> bool:
        return record.get("type") == "recording" and "schema" in record

    def feed(self, record: JsonObject) -> None:
        kind = record.get("type")
        session = self.session(text(record.get("session")) if kind == "recording" else None)
        if kind == "recording":
            check_schema(record.get("schema"), FORMAT_VERSION, "recordings", self.source, self.line)
            session.is_by_gate = record.get("source") in ("hook", "mcp-proxy")
        elif kind == "session":
            session.agent = text(record.get("agent")) or session.agent
            session.cwd, session.pid = text(record.get("cwd")), integer(record.get("pid"))
            for key in ("start", "end"):
                session.cover(parse_time(record.get(key)))
        elif kind == "call":
            self._call(record)
        elif kind == "seal" and "ending" in record:
            # These calls needed the user's approval and never ran, so the user refused them.
            for call in self._asked.values():
                call.status = "denied"
                session.note_change(call)

    def _call(self, record: JsonObject) -> None:
        try:
            call, session = call_from_json(record), self.session(None)
        except ValueError:
            self.note("calls that could not be read were skipped")
            return
        session.put(call)
        session.cover(call.start)
        session.cover(call.end)
        self._asked.pop(call.id, None)
        if record.get("decision") == "ask" and call.status == "unfinished" and not record.get("observed"):
            self._asked[call.id] = call
