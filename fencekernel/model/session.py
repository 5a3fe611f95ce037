"""What an agent says that it did. The agent's own user wrote it, so all of it is a claim."""

import zlib
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from fencekernel.model.gap import Gap

CallKind = Literal["shell", "read", "write", "search", "fetch", "other"]
# `denied` never ran, so it explains nothing. `invalid` was thrown out by the agent itself, not by a person.
CallStatus = Literal["ok", "failed", "denied", "invalid", "unfinished"]
# The `agent` of a session whose calls our MCP proxy has timed, and whose process it started.
MCP_SERVER = "mcp-server"
# The agent of a session that `Guard` records.
GUARDED = "python"


@dataclass(slots=True)
class ToolCall:
    """One thing that the model asked the agent to do."""

    id: str
    tool: str
    kind: CallKind
    start: float
    end: float | None = None
    status: CallStatus = "unfinished"
    commands: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    cwd: str | None = None
    # Its processes are meant to go on after it has returned.
    background: bool = False
    subagent: str | None = None
    # The file and the line at which it is logged.
    logged_at: tuple[str, int] | None = field(default=None, compare=False)

    @property
    def ran(self) -> bool:
        return self.status not in ("denied", "invalid")

    @property
    def subject(self) -> str:
        return "; ".join(self.commands) or ", ".join(self.paths or self.urls)


class Passage(NamedTuple):
    """A text that the model was given: the user's own words, a call's result, or a file that was attached."""

    time: float
    kind: Literal["prompt", "result", "attachment"]
    tool_call: str | None
    # An attachment's name.
    source: str | None
    # Compressed, since a day's results are many megabytes.
    packed: bytes

    @property
    def text(self) -> str:
        return zlib.decompress(self.packed).decode()


@dataclass(slots=True)
class Session:
    """One conversation in an agent's log."""

    id: str
    agent: str
    source: str
    start: float | None = None
    end: float | None = None
    cwd: str | None = None
    version: str | None = None
    # The agent's pid, where its log claims one.
    pid: int | None = None
    calls: dict[str, ToolCall] = field(default_factory=dict)
    # By the call's id, for a result. They are never stored or printed, but for a finding's excerpt.
    passages: dict[str, Passage] = field(default_factory=dict, repr=False)
    gaps: list[Gap] = field(default_factory=list)
    # False for a process tree that is judged with no log. Any calls were rebuilt from the kernel's records.
    has_log: bool = True
    # Our hook or MCP proxy wrote it, and not the agent's own process.
    is_by_gate: bool = False
    # The ids of the calls that changed after they were added, once for each change.
    changed_calls: list[str] = field(default_factory=list, repr=False, compare=False)

    def note_change(self, call: ToolCall) -> None:
        """Record that one of the calls was changed, so that indexes of the session take it in again."""
        self.changed_calls.append(call.id)

    def put(self, call: ToolCall) -> None:
        """Add a call, in place of any that has its id."""
        if call.id in self.calls:
            self.note_change(call)
        self.calls[call.id] = call

    def cover(self, time: float | None) -> None:
        """Stretch the session's span over `time`."""
        if time is not None:
            self.start = time if self.start is None else min(self.start, time)
            self.end = time if self.end is None else max(self.end, time)


class SessionChanges:
    """Tells one reader what a growing session has gained, at a cost that depends on the gain alone."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._call_count = self._passage_count = 0
        self._change_count = len(session.changed_calls)

    def calls(self) -> list[ToolCall]:
        """Return the calls that were changed or added since the last time. The first time, all of them."""
        calls, changed = self.session.calls, self.session.changed_calls
        added = list(islice(reversed(calls), len(calls) - self._call_count))[::-1]
        older = set(changed[self._change_count :]).difference(added)
        self._call_count, self._change_count = len(calls), len(changed)
        return [calls[name] for name in (*sorted(older), *added)]

    def passages(self) -> dict[str, Passage]:
        """Return the passages that were added since the last time."""
        passages = self.session.passages
        added = list(islice(reversed(passages.items()), len(passages) - self._passage_count))
        self._passage_count = len(passages)
        return dict(reversed(added))
