"""Codex's rollouts, in all their generations."""

import json
import re
from collections.abc import Callable
from urllib.parse import unquote

from fencekernel.agents.logs.reader import LogReader, all_text, arguments
from fencekernel.agents.tools import call_from_arguments, logged_command, patched_files
from fencekernel.model.clock import LATEST, parse_time
from fencekernel.model.json_values import JsonObject, integer, mapping, text, texts
from fencekernel.model.session import Session, ToolCall

_ENVELOPES = ("session_meta", "turn_context", "response_item", "event_msg")
_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_JS_STRING = re.compile(
    r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?|`[^`\\]*(?:\\.[^`\\]*)*`?""", re.DOTALL
)
_JS_COMMAND_KEY = re.compile(r"""\b(?:cmd|command)["']? ?: ?$""")
_DENIAL = re.compile(r"[^\n]{0,200}?(?:rejected by user|user rejected|rejected: |aborted by user)")
_EXIT_CODE = re.compile(r'(?:Process exited with code|Exit code:|"exit_code": ?) ?(-?\d{1,4})')
# A call and its output that are stamped this close were both written after the run.
_WRITTEN_TOGETHER = 0.1
# A fork begins with a copy of its parent's history, stamped anew all at once.
_COPIED_HISTORY = 1.0
# The oldest rollouts have one time, in their header.
_UNTIMED_SPAN = 86400


def _parent_thread(header: JsonObject) -> str | None:
    spawn = mapping(mapping(mapping(header.get("source")).get("subagent")).get("thread_spawn"))
    return text(header.get("parent_thread_id") or spawn.get("parent_thread_id"))


class CodexReader(LogReader):
    agent = "codex"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._cwd: str | None = None
        self._subagent: str | None = None
        self._opened_at = self._copy_ends = 0.0
        # The time of the last record before the latest burst of them.
        self._before_burst = self._latest = 0.0
        self._earliest_start: dict[str, float] = {}

    @staticmethod
    def recognises(record: JsonObject) -> bool:
        is_bare_header = "type" not in record and {"id", "timestamp", "instructions"} <= record.keys()
        return (
            (record.get("type") in _ENVELOPES and "payload" in record)
            or "record_type" in record
            or is_bare_header
        )

    @staticmethod
    def parent_session(name: str, first_record: Callable[[], JsonObject]) -> str | None:
        return _parent_thread(mapping(first_record().get("payload"))) if name.startswith("rollout-") else None

    def feed(self, record: JsonObject) -> None:
        time = parse_time(record.get("timestamp"))
        kind, payload = record.get("type"), mapping(record.get("payload", record))
        if kind == "session_meta" or (kind is None and "id" in record and time is not None):
            self._header(payload, time, untimed=kind is None)
            return
        session = self.session(None)
        session.cover(time)
        if time is not None:
            if time - self._latest > _WRITTEN_TOGETHER:
                self._before_burst = self._latest or time
            self._latest = time
            if time < self._copy_ends:
                return
        inner = payload.get("type")
        if kind == "turn_context":
            self._cwd = text(payload.get("cwd")) or self._cwd
        elif inner in _CALLS:
            self._begin(session, payload, time)
        elif inner in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
            self._finish(session, payload, time)
        elif inner == "item_completed":
            self._completed(session, mapping(payload.get("item")), payload, time)
        elif inner in ("exec_command_end", "patch_apply_end"):
            self._completed(session, payload | {"id": payload.get("call_id")}, {}, time)
        elif (
            isinstance(inner, str)
            and inner.endswith("_call")
            and ("arguments" in payload and "search" not in inner)
        ):
            self.note("tool calls of a type that this version does not know were skipped")

    def _header(self, header: JsonObject, time: float | None, *, untimed: bool) -> None:
        if time is not None and self.sessions and 0 <= time - self._opened_at < _COPIED_HISTORY:
            self._copy_ends = self._opened_at + _COPIED_HISTORY
            return
        # A subagent runs inside its parent's process, so its calls are part of that session.
        parent = _parent_thread(header)
        session = self.session(parent or text(header.get("id")))
        self._subagent = text(header.get("id")) if parent else None
        self._cwd = text(header.get("cwd"))
        session.cwd, session.version = session.cwd or self._cwd, text(header.get("cli_version"))
        session.cover(parse_time(header.get("timestamp")))
        session.cover(time)
        self._opened_at = self._latest = time or 0
        if header.get("forked_from_id"):
            self._copy_ends = self._opened_at + _COPIED_HISTORY
        if untimed and time is not None:
            session.cover(min(time + _UNTIMED_SPAN, LATEST))
            self.note("this old rollout has no times, so commands are matched by their text alone, for a day")

    def _begin(self, session: Session, payload: JsonObject, time: float | None) -> None:
        call_id, start = (
            text(payload.get("call_id") or payload.get("id")),
            time or self._latest or session.start,
        )
        if call_id is None or start is None:
            self.note("tool calls with no id or no time were skipped")
            return
        tool = text(payload.get("name")) or "local_shell"
        given = arguments(payload.get("arguments") or payload.get("action"))
        call = call_from_arguments(call_id, tool, start, given)
        source = text(payload.get("input") or given.get("input") or given.get("patch")) or ""
        if tool == "exec":
            _read_code(call, source)
        elif tool == "apply_patch" or call.subject.startswith(("apply_patch", "applypatch")):
            call.kind, call.paths, call.commands = "write", patched_files(source or call.subject), []
        elif tool == "write_stdin":
            call.commands = texts(*(text(given.get("chars")) or "").split("\n"))
        elif tool.startswith("mcp__") or payload.get("namespace"):
            call.kind = "other" if call.kind == "shell" else call.kind
        call.cwd = _folder(call.cwd or given.get("working_directory"), self._cwd)
        call.subagent = self._subagent
        if self.add_call(session, call) is call and time is not None:
            self._earliest_start[call_id] = self._before_burst

    def _finish(self, session: Session, payload: JsonObject, time: float | None) -> None:
        call = session.calls.get(text(payload.get("call_id")) or "")
        if call is None:
            self.note("results of tool calls that are not in the log")
            return
        earliest = self._earliest_start.pop(call.id, None)
        if earliest and time is not None and time - call.start < _WRITTEN_TOGETHER:
            call.start = min(call.start, earliest)
        # What follows "Output:" is the command's own, and may say anything.
        summary = all_text(payload.get("output")).partition("Output:")[0]
        call.background |= "Process running with session ID" in summary or "Script running" in summary
        if call.end is None and time is not None:
            call.end = max(time, call.start)
        if call.status == "unfinished":
            code = _EXIT_CODE.search(summary)
            denied = code is None and not summary.startswith("{") and _DENIAL.match(summary)
            call.status = "denied" if denied else "failed" if code and int(code[1]) else "ok"

    def _completed(self, session: Session, item: JsonObject, times: JsonObject, time: float | None) -> None:
        """An item has the real command, where the call may have only code that computes it."""
        call_id, command = text(item.get("id")), logged_command(item.get("command"))
        changes = mapping(item.get("changes"))
        paths = texts(*changes, *(mapping(change).get("move_path") for change in changes.values()))
        if call_id is None or time is None or not (command or paths):
            return
        started, ended = (
            min((integer(times.get(key)) or 0) / 1000, LATEST) for key in ("started_at_ms", "completed_at_ms")
        )
        scripts = (
            [call for call in session.calls.values() if call.tool == "exec"]
            if call_id not in session.calls
            else []
        )
        script = next((call for call in reversed(scripts) if call.start <= (started or time)), None)
        call = session.calls.get(call_id) or script
        if call is None:
            start = started or self._before_burst or time
            call = self.add_call(
                session, ToolCall(call_id, "exec_command" if command else "apply_patch", "write", start)
            )
        if item.get("status") == "declined" and call is not script:
            call.status = "denied"
        if item.get("status") == "declined" and call is script:
            call.commands = [each for each in call.commands if each != command]
            refused = ToolCall(
                call_id, "exec_command", "shell" if command else "write", started or time, time, "denied"
            )
            refused.commands, refused.paths, refused.cwd = texts(command), paths, self._cwd
            self.add_call(session, refused)
            return
        call.commands, call.paths = texts(call.commands, command), texts(call.paths, paths)
        call.kind = "shell" if command else call.kind if call.commands else "write"
        call.cwd = _folder(item.get("cwd"), call.cwd or self._cwd)
        call.start, call.end = min(call.start, started or call.start), max(call.end or 0, ended or time)
        if call.status == "unfinished":
            call.status = (
                "failed"
                if item.get("exit_code") not in (None, 0, "0") or item.get("success") is False
                else "ok"
            )


def _folder(value: object, base: str | None) -> str | None:
    folder = text(value)
    if folder and folder.startswith("file://"):
        return unquote(folder.removeprefix("file://"))
    return folder if folder and (folder[0] == "/" or not base) else f"{base}/{folder}" if folder else base


def _read_code(call: ToolCall, code: str) -> None:
    """Code mode: take the commands and patches that stand in the JavaScript as plain strings."""
    for match in _JS_STRING.finditer(code):
        value = _js_string(match[0])
        if _JS_COMMAND_KEY.search(code[max(match.start() - 12, 0) : match.start()]):
            call.commands += texts(value)
        call.paths += patched_files(value)
    call.kind = "shell" if call.commands else "write" if call.paths else "other"


def _js_string(literal: str) -> str:
    if literal[0] == '"':
        try:
            return text(json.loads(literal)) or ""
        except ValueError:
            pass
    return re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), literal[1:-1])


READER = CodexReader
