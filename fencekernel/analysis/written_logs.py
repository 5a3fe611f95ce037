"""Reports the agents' logs that the audit log shows being written, and that are now missing or shorter."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from fencekernel.agents.behaviour import agent_logging_to
from fencekernel.correlate.calls import MAX_SKEW_SECONDS
from fencekernel.correlate.locate import log_marks
from fencekernel.model.clock import rfc3339
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.paths import is_within
from fencekernel.model.report import SessionSummary
from fencekernel.model.session import Session
from fencekernel.telemetry.audit.files import times_in
from fencekernel.telemetry.audit.index import LogIndex
from fencekernel.text.display import from_bytes

_SUFFIX, _HEX_SUFFIX = b".json", b".json".hex().upper().encode()
_LOG_NAME = re.compile(rb"\.jsonl?(?=\\?\")")
# An agent adds a few records with no time when it exits, which may be long after its last call.
_MAX_UNTIMED_WRITES = 3


@dataclass
class _Writes:
    first: Event
    last: Event
    # Those after the last record that the log still has.
    late_seconds: set[int] = field(default_factory=set)
    removal: Event | None = None


def may_name_a_log(text: bytes) -> bool:
    return _SUFFIX in text or _HEX_SUFFIX in text


def written_log(event: Event) -> str | None:
    """Return the path of the agent's log that the event writes, if it writes one."""
    path = event.target if event.kind == "rename" else event.path if event.writes else None
    return path if path and event.outcome == "ok" and path[0] == "/" and agent_logging_to(path) else None


def _process(event: Event) -> str:
    return f"pid {event.actor.pid} ({os.path.basename(event.actor.exe or '?')})"


class _LogCheck:
    def __init__(self, index: LogIndex, sessions: Sequence[Session]) -> None:
        self._index = index
        self._marks = [(mark, session) for session in sessions for mark in log_marks(session)]
        self.session_of = cache(self._session_of)

    def _session_of(self, path: str) -> Session | None:
        return next((session for mark, session in self._marks if mark in path), None)

    def _is_accounted_for(self, path: str, time: float) -> bool:
        session = self.session_of(path)
        return session is not None and time <= (session.end or 0) + MAX_SKEW_SECONDS

    def _needs_decoding(self, position: int) -> bool:
        """Return whether a block names a log at a time that the log itself does not cover."""
        data = self._index[position].data
        for found in _LOG_NAME.finditer(data):
            line = data[data.rfind(b"\n", 0, found.start()) + 1 : found.end()]
            path = from_bytes(line.rpartition(b'"')[2])
            if agent_logging_to(path) and not self._is_accounted_for(path, max(times_in(line), default=1e18)):
                return True
        return _HEX_SUFFIX in data

    def writes(self) -> dict[str, _Writes]:
        found: dict[str, _Writes] = {}
        blocks = self._index.read(
            0, cache(self._needs_decoding), lambda _node, _actor, text: may_name_a_log(text)
        )
        for event in (item for _, items in blocks for item in items or () if isinstance(item, Event)):
            if path := written_log(event):
                writes = found.setdefault(path, _Writes(event, event))
                writes.last = event
                if not self._is_accounted_for(path, event.time):
                    writes.late_seconds.add(int(event.time))
            elif event.kind in ("delete", "rename") and event.outcome == "ok" and event.path in found:
                found[event.path].removal = event
        return found


def _why_absent(path: str, writes: _Writes, folder: str | None) -> str | None:
    """Say what became of a log that gave no session. None if it is there, and was not asked about."""
    try:
        os.lstat(path)
    except PermissionError:
        return None if folder else "it cannot be read without sudo"
    except (OSError, ValueError):
        if removal := writes.removal:
            return f"it is now missing: {_process(removal)} removed it at {rfc3339(removal.time)}"
        return "it is now missing: it was deleted, or is on another host"
    is_asked_about = folder is None or is_within(path, os.path.abspath(folder))
    return "it now has no session that can be read" if is_asked_about else None


def log_gaps(
    index: LogIndex,
    sessions: Sequence[Session],
    outlasting: Sequence[SessionSummary],
    folder: str | None = None,
) -> Iterator[Gap]:
    """Yield a gap for each written log that is missing from `sessions`, or that has lost its end.

    `outlasting` are those whose agent ran commands after their last record. With a `folder`, a log that
    exists elsewhere on this host is not reported.
    """
    check = _LogCheck(index, sessions)
    written = check.writes()
    for path, writes in written.items():
        if check.session_of(path) is None and (why := _why_absent(path, writes, folder)):
            message = f"{_process(writes.first)} wrote this agent's log, and {why}"
            message += "; `fencekernel scan` judges the session without it" if folder else ""
            yield Gap("session-log", message, time=writes.first.time, source=path, node=writes.first.node)
    late = {id(check.session_of(path)): writes for path, writes in written.items() if writes.late_seconds}
    for session in sessions:
        after = late.get(id(session))
        end = session.end or 0
        agents = {
            (agent.node, agent.pid) for one in outlasting if one.session is session for agent in one.processes
        }
        # One process can serve several sessions in turn, and then its later commands are another's.
        others = (writes.last for path, writes in written.items() if check.session_of(path) is not session)
        has_moved_on = any(last.time > end and (last.node, last.actor.pid) in agents for last in others)
        is_outlasted = bool(agents) and (after or not has_moved_on)
        if is_outlasted or (after and len(after.late_seconds) > _MAX_UNTIMED_WRITES):
            evidence = (
                f"was still writing it at {rfc3339(after.last.time)}" if after else "ran commands later"
            )
            message = f"this log is shorter than what was written: it ends at {rfc3339(end)}, but the agent"
            yield Gap("session-log", f"{message} {evidence}", source=session.source, session=session.id)
