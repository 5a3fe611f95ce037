"""Tracks what a log could and could not show of one session."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import replace

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.correlate.calls import SLACK
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.clock import rfc3339
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.session import Session, SessionChanges, ToolCall
from fencekernel.telemetry.audit.gaps import gap_in

RULES_HINT = (
    "before the agent starts, load the exec, open and connect rules that `fencekernel audit-rules` prints"
)
_UNSEEN_KINDS = {
    "exec": "the log has no exec record of this session: programs that it ran are not seen",
    "open": "the log has no open record of this session: files that it read or wrote are not seen",
    "connect": "the log has no connect record of this session: it made no connection, or none is seen",
    "fork": "the log has no fork record of this session: orphans and subshells may be missed",
    "rename": "the log has no rename record of this session: a file moved into place may not be seen",
}
_HIDING_GAPS = ("lost", "auditd", "rules", "overlap", "incomplete")
_MAX_GAPS = 10_000


class Coverage:
    """Counts a session's events, and reports the gaps in the log and the calls that left no trace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # The time that the log is known to cover. Only a call within it can be reported as untraced.
        self.log_range = (0.0, 0.0)
        # It ran under audit rules of our own, so a kind of record that is missing did not happen.
        self.has_all_rules = False
        self.kinds: Counter[str] = Counter()
        self.first_time: float | None = None
        self.last_time = 0.0
        self._gaps: list[Gap] = []
        self._overflow = GapTally()
        self._unresolved_paths = 0
        self._changes = SessionChanges(session)
        # By id, the finished shell calls that `untraced` has yet to decide on.
        self._undecided: dict[str, ToolCall] = {}
        self._reported: set[str] = set()

    def count(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        self.kinds[event.kind if event.outcome != "denied" or event.kind == "denial" else "refused"] += 1
        self.first_time = event.time if self.first_time is None else min(self.first_time, event.time)
        self.last_time = max(self.last_time, event.time)
        if (event.record or event.kind == "other") and (gap := gap_in(event)) and gap.kind == "io_uring":
            self.add_gap(gap)
        if not event.path_resolved and event.kind == "open" and event.outcome == "ok":
            self._unresolved_paths += 1

    def add_gap(self, gap: Gap) -> None:
        if len(self._gaps) < _MAX_GAPS:
            self._gaps.append(gap)
        else:
            self._overflow.add(gap)

    def untraced(self, traced: Container[str], before: float = math.inf) -> list[ToolCall]:
        """Return, once each, the shell calls that ended before a time and that the log covers but lacks."""
        # Typed input and commands guessed from code need not start a process.
        exempt = of_any_agent("typing_tools") + of_any_agent("code_tools")
        for call in self._changes.calls():
            self._undecided.pop(call.id, None)
            has_run = call.kind == "shell" and call.status in ("ok", "failed")
            if has_run and call.tool not in exempt and call.id not in self._reported:
                self._undecided[call.id] = call
        found = []
        for call in list(self._undecided.values()):
            end = call.end or call.start
            if call.id in traced:
                del self._undecided[call.id]
            elif end < before and end <= self.log_range[1] and self.first_time is not None:
                del self._undecided[call.id]
                found += [call] if self._covers(call) else []
        self._reported.update(call.id for call in found)
        return found

    def _covers(self, call: ToolCall) -> bool:
        """Return whether the call's shell would be in the log, had it run."""
        end = call.end or call.start
        if self.first_time is None or not self.first_time <= call.start <= end <= self.log_range[1]:
            return False
        for gap in self._gaps:
            # Removed rules and a stopped auditd hide all later events. A loss is over when it is noticed.
            since = self.first_time if gap.kind in ("rules", "auditd") else call.start - SLACK
            if gap.kind in _HIDING_GAPS and gap.time is not None and since <= gap.time <= end + SLACK:
                return False
        return True

    def gaps(self) -> Iterator[Gap]:
        start = self._session.start or 0
        first, last = min(start, self.first_time or start), max(self._session.end or 0, self.last_time)
        tally = GapTally()
        for gap in (*self._gaps, *self._overflow):
            if gap.time is None or first <= gap.time <= last:
                tally.add(gap)
        unsure = ("exec",) if self.has_all_rules else _UNSEEN_KINDS
        messages = [_UNSEEN_KINDS[kind] for kind in unsure if not self.kinds[kind]]
        if self.log_range[0] > start + SLACK:
            messages.append(f"the log begins at {rfc3339(self.log_range[0])}, after the session did")
        last_call = max((call.end or call.start for call in self._session.calls.values()), default=0)
        if self.log_range[1] < last_call - SLACK:
            messages.append(f"the log ends at {rfc3339(self.log_range[1])}, before the session did")
        for message in messages:
            tally.add(Gap("coverage", message))
        if self._unresolved_paths:
            message = "files were opened relative to a folder that the log does not name"
            tally.add(Gap("path", message, self._unresolved_paths))
        return (replace(gap, session=self._session.id) for gap in tally)
