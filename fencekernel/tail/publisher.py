"""Sends results to the output and the recorder, skipping those that were reported before a restart."""

import hashlib
import json
import time
from collections import deque
from copy import deepcopy
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from fencekernel.analysis.live_session import LiveSession
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Finding, Severity
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.report import SessionSummary
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.model.sink import Ending, Sink
from fencekernel.tail.checkpoint import Checkpoint
from fencekernel.tail.output import Output

if TYPE_CHECKING:
    from fencekernel.evidence.recorder import Recorder, SessionRecorder

# Gaps with one message within this time are reported as one, with their count.
_GAP_BATCH_SECONDS = 1.0
_GAPS = "gaps"


class Publisher:
    """Publishes the host's gaps, and remembers in the checkpoint what has been reported."""

    def __init__(self, output: Output, checkpoint: Checkpoint | None) -> None:
        self.output, self.checkpoint = output, checkpoint
        self.recorder: Recorder | None = None
        self._recorders: WeakKeyDictionary[LiveSession, SessionRecorder] = WeakKeyDictionary()
        # The sessions that have been announced, and have not ended.
        self.open: list[LiveSession] = []
        self.has_seen_a_session = False
        self._at_restart = deepcopy(checkpoint)
        self._unclaimed_marks = dict(checkpoint.marks) if checkpoint else {}
        self._batch: list[tuple[int | None, Gap]] = []
        self._batch_ends = 0.0
        # Gaps about one session, which may not have begun yet.
        self._session_gaps: deque[Gap] = deque(maxlen=256)

    def sinks_for(self, live: LiveSession) -> list[Sink]:
        output = _SessionOutput(self, live)
        if self.recorder is None:
            return [output]
        from fencekernel.evidence.recorder import SessionRecorder

        recorder = self._recorders[live] = SessionRecorder(self.recorder)
        # The recording must have begun before the output adds the earlier gaps to it.
        return [recorder, output]

    @property
    def unfinished(self) -> int | None:
        """The position of the oldest gap that is still to be reported."""
        return min((position for position, _ in self._batch if position is not None), default=None)

    def is_old_event(self, live: LiveSession, position: int) -> bool:
        """Mark this event as reported, and return whether it was already reported before the restart."""
        if self.checkpoint is None or self._at_restart is None:
            return False
        own, roots = f"session {live.session.id}", [f"pid {agent.pid}" for agent in live.summary.processes]
        # A process tree may have been reported before its log was found.
        for key in [own] if live.session.has_log else [own, *roots]:
            self.checkpoint.marks[key] = max(self.checkpoint.marks.get(key, 0), position)
        if position > self._at_restart.reached:
            return False
        is_settled = not live.session.has_log and position < self._at_restart.settled
        return is_settled or any(position <= self._at_restart.marks.get(key, -1) for key in (own, *roots))

    def name_for(self, name: str, position: int) -> str:
        """Return the name that the tree first seen at `position` had before a restart, or else `name`.

        A name ends in the tree's start time, which a restart can take from /proc or from a later record.
        """
        own, stem = f"session {name}", f"session {name.rpartition('-')[0]}"
        earlier = [
            key
            for key, last in self._unclaimed_marks.items()
            if position <= last and key.rpartition("-")[0] == stem
        ]
        key = own if own in earlier or not earlier else earlier[0]
        self._unclaimed_marks.pop(key, None)
        return key.removeprefix("session ")

    def is_old_result(self, position: int, *identity: object) -> bool:
        """`is_old_event`, for a result that no single event caused. Checkpoints store `identity`'s hash."""
        if self.checkpoint is None or self._at_restart is None:
            return False
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.checkpoint.told[name] = max(position, self.checkpoint.reached)
        return name in self._at_restart.told

    def _is_old_gap(self, position: int, gap: Gap) -> bool:
        if self.checkpoint is None or self._at_restart is None:
            return False
        # When a hole in the serial numbers is noticed depends on how fast the log is read.
        if gap.kind == "lost":
            return self.is_old_result(position, gap.message, gap.time, gap.count)
        self.checkpoint.marks[_GAPS] = max(self.checkpoint.marks.get(_GAPS, 0), position)
        return position <= self._at_restart.marks.get(_GAPS, -1)

    def gap(self, gap: Gap, position: int | None = None) -> None:
        """Queue a gap. It has a `position` if it comes from the log, so that a restart would repeat it."""
        if not self._batch:
            self._batch_ends = time.monotonic() + _GAP_BATCH_SECONDS
        self._batch.append((position, gap))
        if gap.kind in ("session-log", "manifest", "coverage") and (gap.session or gap.source):
            self._session_gaps.append(gap)

    def announce(self, item: RunRecord | PolicyChange, position: int) -> None:
        """Report a run's start or end, or a change to a policy."""
        if not self.is_old_result(position, json.dumps(item.to_dict())):
            self.output.notice(item)

    def record_gaps(self, live: LiveSession) -> None:
        """Add to a session's recording the host's gaps during it, and those about it."""
        session = live.session
        own = [gap for gap in self._session_gaps if gap.session == session.id or gap.source == session.source]
        for gap in own:
            self._session_gaps.remove(gap)
        for gap in (*live.take_gaps(), *own):
            if recorder := self._recorders.get(live):
                recorder.add(gap)

    def flush(self, now: float, *, final: bool = False) -> None:
        for gap in self.output.dropped():
            self.gap(gap)
        if self._batch and (final or now >= self._batch_ends):
            fresh = GapTally()
            for position, gap in self._batch:
                if position is None or not self._is_old_gap(position, gap):
                    fresh.add(gap)
            self._batch = []
            for gap in fresh:
                self.output.gap(gap)
            for live in self.open:
                self.record_gaps(live)
        if self.recorder:
            self.recorder.flush(now)


class _SessionOutput(Sink):
    """Sends one session's results to the output, unless they were reported before a restart."""

    def __init__(self, publisher: Publisher, live: LiveSession) -> None:
        self._publisher, self._output, self._live = publisher, publisher.output, live
        self._reported: dict[str, Severity] = {}

    def _is_new(self, *identity: object) -> bool:
        live = self._live
        if live.position is None:
            return not self._publisher.is_old_result(0, live.session.id, *identity)
        return not self._publisher.is_old_event(live, live.position)

    def session_started(self, summary: SessionSummary) -> None:
        self._publisher.open.append(self._live)
        self._publisher.has_seen_a_session = True
        if self._is_new():
            self._output.session(self._live)
        self._publisher.record_gaps(self._live)

    def event(self, attributed: AttributedEvent) -> None:
        if self._is_new():
            self._output.event(attributed)

    def gap(self, gap: Gap) -> None:
        if self._is_new():
            self._output.gap(gap)

    def finding(self, finding: Finding) -> None:
        if self._is_new(*finding.key):
            self._output.finding(finding, self._live, replaces=self._reported.get(finding.id))
            if finding.suppressed is None:
                self._reported[finding.id] = finding.severity

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        self._publisher.open.remove(self._live)
        if ending == "ended" and self._is_new(self._live.coverage.last_time):
            self._output.session(self._live, has_ended=True)
