"""What every log format's reader has in common, and careful access to JSON of unknown shape."""

import json
import os
import shlex
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from fencekernel.agents.logs.records import Record
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.session import CallKind, Session, ToolCall


class LogReader(ABC):
    """Takes a log's records one at a time, so that it can also follow a log as it grows."""

    agent: ClassVar[str]

    def __init__(self, source: str) -> None:
        self.source = source
        self.line = 0
        self.sessions: dict[str, Session] = {}
        self.gaps = GapTally()

    @staticmethod
    @abstractmethod
    def recognises(record: Record) -> bool: ...

    @abstractmethod
    def feed(self, record: Record) -> None: ...

    def session(self, session_id: str | None) -> Session:
        """A record with no id of its own belongs to the latest session, or to one named after the file."""
        session_id = (
            session_id
            or next(reversed(self.sessions), None)
            or os.path.basename(self.source).partition(".")[0]
        )
        session = self.sessions.pop(session_id, None) or Session(session_id, self.agent, self.source)
        self.sessions[session_id] = session
        return session

    def note(self, message: str) -> None:
        self.gaps.add(Gap("session-log", message, source=self.source, line=self.line))

    def add_call(self, session: Session, call: ToolCall) -> ToolCall:
        """Return the call that stands in the session: the earlier one, if this repeats it."""
        known = session.calls.setdefault(call.id, call)
        if known is not call:
            self.note("repeated tool calls; each was counted once")
        session.cover(call.start)
        session.cover(call.end)
        return known


def text(value: object) -> str | None:
    """JSON can spell half a surrogate pair, which no output could encode."""
    if not isinstance(value, str) or not value:
        return None
    return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()


def texts(*values: object) -> list[str]:
    flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(filter(None, map(text, flat))))


def mapping(value: object) -> Record:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def arguments(value: object) -> Record:
    """Tool arguments come as an object, or as its JSON in a string."""
    try:
        return mapping(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        return {}


def integer(value: object) -> int | None:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 24:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e24 else None


def all_text(value: Any, depth: int = 0) -> str:
    """Return the start of a result, which may be a string or parts within parts."""
    if isinstance(value, list | dict) and depth < 6:
        parts = (
            value
            if isinstance(value, list)
            else [each for key, each in value.items() if key not in ("type", "id", "name")]
        )
        return "\n".join(filter(None, (all_text(part, depth + 1) for part in parts[:16])))
    return value[:4096] if isinstance(value, str) else ""


def command_text(value: object) -> str | None:
    """Return the script of `[sh, -c, script]`, or any other argv as a command line."""
    if not isinstance(value, list):
        return text(value)

    words = [text(word) or "" for word in value]
    if len(words) == 3 and words[0].endswith("sh") and words[1] in ("-c", "-lc"):
        return words[2] or None
    return shlex.join(words) or None


def call_from_arguments(call_id: str, tool: str, start: float, given: Record) -> ToolCall:
    """For a tool that we do not know, such as an MCP server's: judge by the usual names of arguments."""
    commands = texts(command_text(given.get("command") or given.get("cmd") or given.get("full_command")))
    keys = (
        "file_path",
        "path",
        "paths",
        "absolute_path",
        "notebook_path",
        "filename",
        "source",
        "destination",
    )
    paths, urls = texts(*map(given.get, keys)), texts(given.get("url"), given.get("urls"))
    writes = any(
        word in tool.lower() for word in ("write", "edit", "create", "move", "delete", "replace", "patch")
    )
    kind: CallKind = (
        "shell" if commands else "fetch" if urls else "other" if not paths else "write" if writes else "read"
    )
    cwd = text(given.get("workdir") or given.get("cwd"))
    return ToolCall(call_id, tool, kind, start, commands=commands, paths=paths, urls=urls, cwd=cwd)
