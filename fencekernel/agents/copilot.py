"""Reads GitHub Copilot CLI's session events."""

import re

from fencekernel.agents.logs.reader import LogReader, all_text, arguments
from fencekernel.agents.tools import call_from_arguments, patched_files
from fencekernel.model.clock import parse_time
from fencekernel.model.json_values import JsonObject, mapping, text, texts
from fencekernel.model.session import Session

_SEARCH_TOOLS = ("grep", "rg", "glob")
# What a command prints comes before this last line.
_STILL_RUNNING = re.compile(
    r"<command [^\n]*(?:still running|in background|in detached background)[^\n]*>\s*$"
)
# These repeat a call that has, or will have, an event of its own.
_ANNOUNCEMENTS = ("assistant.", "permission.", "hook.", "subagent.")


class CopilotReader(LogReader):
    """Reads one session's `events.jsonl`, which has its subagents' events too."""

    agent = "copilot"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._cwd: str | None = None

    @staticmethod
    def recognises(record: JsonObject) -> bool:
        kinds = ("session.start", "session.resume", "tool.execution_start")
        return record.get("type") in kinds and isinstance(record.get("data"), dict)

    def feed(self, record: JsonObject) -> None:
        kind, data = text(record.get("type")) or "", mapping(record.get("data"))
        time = parse_time(record.get("timestamp"))
        session = self.session(text(data.get("sessionId")) if kind == "session.start" else None)
        session.cover(time)
        if kind in ("session.start", "session.resume"):
            session.cover(parse_time(data.get("startTime")))
            session.cwd = session.cwd or text(mapping(data.get("context")).get("cwd"))
            session.version = session.version or text(data.get("copilotVersion"))
        elif kind == "session.context_changed":
            self._cwd = text(data.get("cwd"))
        elif kind in ("tool.execution_start", "tool.user_requested"):
            self._begin(session, data, time, text(record.get("agentId") or data.get("parentToolCallId")))
        elif kind == "tool.execution_complete":
            self._finish(session, data, time)
        elif kind == "user.message":
            # The model wrote a subagent's prompt.
            if time is not None and not (record.get("agentId") or data.get("source")):
                self.add_message(session, "prompt", time, all_text(data.get("content")))
        elif not kind.startswith(_ANNOUNCEMENTS):
            self.note_if_call(session, record)

    def _begin(self, session: Session, data: JsonObject, time: float | None, subagent: str | None) -> None:
        call_id, tool = text(data.get("toolCallId")), text(data.get("toolName")) or "?"
        if call_id is None or time is None:
            self.note("tool calls with no id or no time were skipped")
            return
        if call_id in session.calls:
            return
        given = arguments(data.get("arguments"))
        call = call_from_arguments(call_id, tool, time, given)
        if tool in _SEARCH_TOOLS:
            call.kind, call.paths = "search", call.paths or ["."]
        elif tool == "apply_patch":
            call.kind, call.paths = "write", patched_files(all_text(data.get("arguments")))
        elif tool == "str_replace_editor":
            call.kind, call.commands = "read" if given.get("command") == "view" else "write", []
        elif tool == "write_bash":
            call.kind, call.commands = "shell", texts(given.get("input"))
        elif call.kind == "shell" and data.get("mcpServerName"):
            # The server may well run it on another machine.
            call.kind = "other"
        call.background = given.get("mode") == "async" or given.get("detach") is True
        call.cwd, call.subagent = call.cwd or self._cwd, subagent
        self.add_call(session, call)

    def _finish(self, session: Session, data: JsonObject, time: float | None) -> None:
        call = session.calls.get(text(data.get("toolCallId")) or "")
        if call is None:
            self.note("results of tool calls that are not in the log")
            return
        session.note_change(call)
        call.end = max(time or call.start, call.start)
        output = all_text(mapping(data.get("result")).get("content"))
        if mapping(data.get("error")).get("code") in ("denied", "rejected"):
            call.status = "denied"
        else:
            exit_code = mapping(data.get("shellExecution")).get("exitCode")
            has_failed = not data.get("success") or exit_code not in (None, 0, "0")
            call.status = "failed" if has_failed else "ok"
        call.background |= call.kind == "shell" and bool(_STILL_RUNNING.search(output[-512:]))
        self.add_result(session, call, output)


READER = CopilotReader
